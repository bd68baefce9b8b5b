// Sorts a text into parts as `shunter/decisions/state.py` does, to know where offsets count.

const PART_OF_KEY = new Map([
  ...["request", "user", "prompt"].map((key) => [key, "user"]),
  ...["source", "context", "document", "tools", "previous_answer"].map((key) => [key, "context"]),
  ...["answer", "response"].map((key) => [key, "answer"]),
]);
const PARTS = ["user", "context", "answer"];
const TOKENS = /"[^"\\]*(?:\\.[^"\\]*)*"|[^\s"{}[\]:,]+|[{}[\]]/g;

/** `fields` has the text of each key, if it is a JSON object, and `parts` that of each part. */
export function readState(text) {
  const fields = fieldsOf(text);
  if (!fields) return { fields: new Map(), parts: new Map([["user", { text, keys: [] }]]) };
  const parts = new Map();
  for (const part of PARTS) {
    const keys = [...fields.keys()].filter((key) => (PART_OF_KEY.get(key.toLowerCase()) ?? "context") === part);
    const bare = keys.length === 1 && PART_OF_KEY.has(keys[0].toLowerCase());
    const pieces = keys.map((key) => (bare ? "" : `${key}:\n`) + fields.get(key));
    if (keys.length) parts.set(part, { text: pieces.join("\n\n"), keys });
  }
  return { fields, parts };
}

/** The text in which the offsets of a span question count, and its name if there are others. */
export function searched({ fields, parts }, over) {
  if (over) return { text: fields.get(over), name: over };
  const { text, keys } = parts.get("answer") ?? [...parts.values()][0];
  return { text, name: keys.join(", ") };
}

/** `JSON.parse` would move keys that are numbers to the front, and forget that 1.0 is a float. */
function fieldsOf(text) {
  if (!text.trimStart().startsWith("{")) return null;
  try {
    JSON.parse(text.trim());
    const tokens = text.matchAll(TOKENS);
    const next = () => tokens.next().value[0];
    next();
    const plain = (spelt) => (spelt.startsWith('"') ? JSON.parse(spelt) : spelt);
    return new Map(members(next).map(([key, spelt]) => [key, plain(spelt)]));
  } catch {
    return null;
  }
}

function members(next) {
  const found = [];
  for (let key; (key = next()) !== "}"; ) found.push([JSON.parse(key), spell(next(), next)]);
  return found;
}

/** The value that begins with `token`, as Python writes it compactly with sorted keys. */
function spell(token, next) {
  if (token === "{") {
    const sorted = members(next).sort(([a], [b]) => byCodePoint(a, b));
    return `{${sorted.map(([key, spelt]) => `${JSON.stringify(key)}:${spelt}`)}}`;
  }
  if (token === "[") {
    const items = [];
    while ((token = next()) !== "]") items.push(spell(token, next));
    return `[${items}]`;
  }
  if (token.startsWith('"')) return JSON.stringify(JSON.parse(token));
  if (/^-?\d+$/.test(token)) return String(BigInt(token));
  return /\d/.test(token) ? spellFloat(Number(token)) : token;
}

function spellFloat(number) {
  if (Object.is(number, -0)) return "-0.0";
  if (number && (Math.abs(number) < 1e-4 || Math.abs(number) >= 1e16)) {
    return number.toExponential().replace(/(e[+-])(\d)$/, "$10$2");
  }
  return Number.isInteger(number) ? `${number}.0` : String(number);
}

function byCodePoint(a, b) {
  let index = 0;
  while (index < a.length && a[index] === b[index]) index++;
  return (a.codePointAt(index) ?? -1) - (b.codePointAt(index) ?? -1);
}
