// Calls the server. Paths are relative, so that the page also works behind a proxy's prefix.

import { askForKey, authorization } from "./key.js";

/** A call that failed. `status` is 0 if the server could not be reached, or hung up. */
export class ApiFailure extends Error {
  constructor(message, { status = 0, param = null, code = null, body = null } = {}) {
    super(message);
    Object.assign(this, { status, param, code, body });
  }

  get unreachable() {
    return this.status === 0;
  }
}

export const UNREACHABLE = "The server is not answering. Check that it is running.";
const HUNG_UP = "The connection to the server was lost before the answer ended.";

/** The path of a route that tells of one model. */
export const pathFor = (path, model, query = {}) =>
  `${path}?${new URLSearchParams({ model: model.id, ...query })}`;

/** GET, or POST if there is a `body`. */
export async function json(path, body, signal) {
  return jsonOf(await call(path, body, signal), signal);
}

export const jsonOf = (response, signal) => connected(response.json(), HUNG_UP, signal);

/** Yields the events of a streamed reply. */
export async function* eventsOf(response, signal) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (;;) {
    const { value, done } = await connected(reader.read(), HUNG_UP, signal);
    if (done) throw new ApiFailure(HUNG_UP);
    const lines = (unfinished + value).split("\n");
    unfinished = lines.pop();
    for (const line of lines) {
      if (line === "data: [DONE]") return;
      if (!line.startsWith("data: ")) continue;
      const event = JSON.parse(line.slice("data: ".length));
      if (event.error) throw failureOf(500, event);
      yield event;
    }
  }
}

/** Resolves to a successful response, asking for the key if need be. Throws an `ApiFailure`. */
export async function call(path, body, signal) {
  const options = { method: body ? "POST" : "GET", body: JSON.stringify(body), signal };
  for (;;) {
    const sent = authorization();
    const response = await send(path, options);
    if (response.ok) return response;
    if (response.status !== 401) {
      throw failureOf(response.status, await response.json().catch(() => null));
    }
    // Another call may have been given the key meanwhile.
    if (sent === authorization() && !(await askForKey())) {
      throw new ApiFailure("This server needs its API key.", { status: 401 });
    }
  }
}

/** `fetch` with the key. It resolves to a response of any status. */
export function send(path, { headers, ...options } = {}) {
  const key = authorization();
  headers = { "Content-Type": "application/json", ...(key && { Authorization: key }), ...headers };
  return connected(fetch(path, { headers, ...options }), UNREACHABLE, options.signal);
}

/** Words a network's failure. An abort stays what it is. */
function connected(promise, message, signal) {
  return promise.catch((error) => {
    throw signal?.aborted ? error : new ApiFailure(message);
  });
}

/** Reads OpenAI's envelope, and the `detail` of `/v1/systemone`. */
function failureOf(status, body) {
  const { error, detail } = body ?? {};
  const [first] = Array.isArray(detail) ? detail : [];
  const message = error?.message ?? first?.msg ?? detail ?? `The server answered ${status}.`;
  const param = error?.param ?? first?.loc?.filter((part) => part !== "body").join(".");
  return new ApiFailure(message, { status, param, code: error?.code, body });
}
