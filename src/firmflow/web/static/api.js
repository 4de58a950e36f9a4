/** The client of app.py. Every request is idempotent, so it is retried until the server is reachable. */

const TAB_URL = `/api/tabs/${crypto.randomUUID()}`;
const RETRY_DELAY_MS = 500;

export const config = await (await fetch("/api/config")).json();
/** Dispatches "online" and "offline". */
export const connection = new EventTarget();
export const sleep = (delayMs) => new Promise((resolve) => setTimeout(resolve, delayMs));

export class NotFoundError extends Error {}

/** Returns the response's body as a Blob. Aborting `signal` stops the retries, but not a request in flight. */
export async function sendRequest(url, options = {}, signal = undefined) {
  for (;;) {
    signal?.throwIfAborted();
    let response, body;
    try {
      response = await fetch(url, options);
      body = await response.blob();
    } catch {
      connection.dispatchEvent(new Event("offline"));
      await sleep(RETRY_DELAY_MS);
      continue;
    }
    connection.dispatchEvent(new Event("online"));
    if (response.ok) return body;
    throw new (response.status === 404 ? NotFoundError : Error)(await body.text());
  }
}

/** An upload or a job on the server, identified by the state revision that requested it. */
export class Resource {
  #controller = new AbortController();
  #query;
  #body;

  /** `body` may be a promise. */
  constructor(kind, revision, body, query = {}) {
    this.revision = revision;
    this.url = `${TAB_URL}/${kind}/${revision}`;
    this.#query = new URLSearchParams(query);
    this.#body = body;
  }

  create() {
    const sendBody = async () => this.#requestJson(`${this.url}?${this.#query}`, { method: "PUT", body: await this.#body });
    return (this.creation = sendBody());
  }

  read() {
    return this.#requestJson(this.url);
  }

  /** Deleting a job cancels it. The DELETE must not overtake the PUT. */
  async release() {
    this.#controller.abort();
    await Promise.allSettled([this.creation]);
    await sendRequest(this.url, { method: "DELETE" });
  }

  async #requestJson(url, options) {
    return JSON.parse(await (await sendRequest(url, options, this.#controller.signal)).text());
  }
}

/** Copies `file`, because a later request would fail like a lost connection if the file changed on disk. */
export async function readFile(file) {
  if (file.size > config.max_upload_bytes) {
    throw new Error(`${file.name} exceeds the upload limit of ${config.max_upload_bytes / 2 ** 20} MB.`);
  }
  try {
    return new Blob([await file.arrayBuffer()]);
  } catch (error) {
    throw new Error(`Cannot read ${file.name}: ${error.message}`);
  }
}

export function deleteTab() {
  fetch(TAB_URL, { method: "DELETE", keepalive: true }).catch(() => {});
}
