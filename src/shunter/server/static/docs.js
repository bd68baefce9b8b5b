// Lays out the server's OpenAPI document.

import { json } from "./api.js";
import { $, element, failure } from "./dom.js";

const LIMITS = ["default", "minimum", "exclusiveMinimum", "maximum", "maxItems", "maxLength"];

const nameOf = (reference) => reference.split("/").pop();
const resolve = (schema) => (schema.$ref ? api.components.schemas[nameOf(schema.$ref)] : schema);
const alternatives = (schema) => schema.anyOf ?? schema.oneOf;
const prose = (text) =>
  text.split("`").map((part, index) => (index % 2 ? element("code", {}, part) : part));

/** Its contents are made when it is first opened, since schemas can contain themselves. */
function folded(heading, contents) {
  const details = element("details", {}, element("summary", {}, ...heading));
  details.addEventListener("toggle", () => details.append(...contents()), { once: true });
  return details;
}

function typeOf(schema) {
  if (schema.$ref) return resolve(schema).properties ? nameOf(schema.$ref) : typeOf(resolve(schema));
  if (alternatives(schema)) return alternatives(schema).map(typeOf).join(" | ");
  if ("const" in schema) return JSON.stringify(schema.const);
  if (schema.enum) return schema.enum.map((value) => JSON.stringify(value)).join(" | ");
  return schema.items ? `[${typeOf(schema.items)}]` : (schema.type ?? "any");
}

/** The objects with named fields that a value of this schema can be, or hold. */
function objectsIn(schema) {
  const { properties, items, additionalProperties } = (schema = resolve(schema));
  if (properties) return [schema];
  const inner = alternatives(schema) ?? [items, additionalProperties];
  return inner.filter((each) => each instanceof Object).flatMap(objectsIn);
}

function fields({ properties, required = [] }) {
  const rows = [...new Set([...required, ...Object.keys(properties)])].map((name) => {
    const schema = properties[name];
    const rules = Object.assign({}, ...(alternatives(schema) ?? []), schema);
    const limits = LIMITS.filter((limit) => rules[limit] != null);
    const notes = [
      typeOf(schema),
      ...(required.includes(name) ? ["required"] : []),
      ...limits.map((limit) => `${limit} ${JSON.stringify(rules[limit])}`),
    ];
    const heading = [element("code", {}, name), element("small", {}, notes.join(", "))];
    const objects = objectsIn(schema);
    const row = objects.length ? [folded(heading, () => objects.map(fields))] : heading;
    return element("li", {}, ...row, element("p", {}, ...prose(schema.description ?? "")));
  });
  return element("ul", {}, ...rows);
}

function* bodies({ requestBody, responses }) {
  const parts = { Request: requestBody, Reply: responses[200], Error: responses.default };
  for (const [title, part] of Object.entries(parts)) {
    for (const [mediaType, content] of Object.entries(part?.content ?? {})) {
      yield element("h2", {}, `${title} · ${mediaType}`);
      yield* objectsIn(content.schema ?? content["x-event-data"] ?? {}).map(fields);
    }
  }
}

function routes([path, operations]) {
  return Object.entries(operations).map(([method, operation]) => {
    const heading = [
      element("b", {}, method.toUpperCase()),
      element("code", {}, path),
      element("p", {}, ...prose(operation.description ?? "")),
    ];
    return folded(heading, () => bodies(operation));
  });
}

let api;
try {
  api = await json("openapi.json");
  $("#version").textContent = api.info.version;
  $("main").append(...Object.entries(api.paths).flatMap(routes));
} catch (error) {
  $("main").append(failure(error));
}
