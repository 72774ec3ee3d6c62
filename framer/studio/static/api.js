// HTTP client for the studio server. A failed request throws an Error with the server's message and a `status`.

export const HTTP_NOT_FOUND = 404;
const HTTP_BAD_REQUEST = 400;
export const NO_RESPONSE = 0;

function createRequestError(message, status) {
  return Object.assign(new Error(message), { status });
}

function createConnectionError() {
  return createRequestError("The studio server is not responding. Check that it is still running.", NO_RESPONSE);
}

/** Await a network operation. Any failure other than an abort becomes a connection error. */
async function awaitNetwork(promise, signal) {
  try {
    return await promise;
  } catch (error) {
    throw signal?.aborted ? error : createConnectionError();
  }
}

async function sendRequest(path, body, { method = body === undefined ? "GET" : "POST", signal } = {}) {
  const content = body instanceof Blob ? body : JSON.stringify(body);
  const response = await awaitNetwork(fetch(`api/${path}`, { method, body: content, signal }), signal);
  if (response.ok) return response;
  const { error = response.statusText } = await response.json().catch(() => ({}));
  throw createRequestError(error, response.status);
}

/** Send `body` (JSON or a Blob) to `api/<path>` and parse the response. The default method is GET without a body. */
export async function requestJson(path, body, options) {
  const response = await sendRequest(path, body, options);
  return response.json();
}

/**
 * Run a long operation on the server and return its result. Aborting `signal` cancels the operation.
 * The response is NDJSON: progress lines, which go to `onProgress`, and a last line that has no newline.
 */
export async function requestStream(path, body, { signal, onProgress } = {}) {
  const response = await sendRequest(path, body, { signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let lastLine = "";
  while (true) {
    const { value, done } = await awaitNetwork(reader.read(), signal);
    if (done) break;
    const lines = value.split("\n");
    lines[0] = lastLine + lines[0];
    lastLine = lines.pop();
    for (const line of lines) onProgress?.(JSON.parse(line));
  }
  if (!lastLine) throw createConnectionError();
  const { result, error } = JSON.parse(lastLine);
  if (error) throw createRequestError(error, HTTP_BAD_REQUEST);
  return result;
}

export const isAbortError = (error) => error?.name === "AbortError";

/** The server's models and limits: { models, limits }. */
export const session = await requestJson("session");
