// Reads JSON from the proxy, and gives up on one that hangs.

/** Fetches JSON. A failure throws an Error with a readable message and the `status` of any reply. */
export async function get(path, parameters = {}, timeoutMs = 5000) {
  // This leaves out any credentials in the page's own address, which fetch would refuse.
  const url = `${location.origin}${location.pathname}/${path}?${new URLSearchParams(parameters)}`;
  let reply;
  try {
    reply = await fetch(url, { cache: "no-store", signal: AbortSignal.timeout(timeoutMs) });
    if (reply.ok) return await reply.json();
  } catch (error) {
    throw new Error(error.name === "TimeoutError" ? "The proxy does not answer." : "The proxy cannot be reached.");
  }
  const body = await reply.json().catch(() => null);
  const message = body?.error?.message ?? `The reply has status ${reply.status}.`;
  throw Object.assign(new Error(message), { status: reply.status });
}

/** This is long enough for a search through the record files. */
export const SEARCH_TIMEOUT_MS = 20000;
