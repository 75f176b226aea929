// This reads answers that go on for as long as the page is open.

/**
 * Without HTTP/2 a browser allows a host six connections, for all of its windows together.
 * So only this many streams are held open, which leaves room for actions. Any other asks again and again.
 */
const heldStreams = 3;
export const askAgainMs = 2000;

/**
 * Calls read, and tells it whether it may hold its connection open.
 * @param {(mayHold: boolean) => Promise<void>} read
 * @returns {Promise<void>}
 */
export async function withConnection(read) {
  // A browser has no locks on a page that came over plain HTTP from another host.
  for (let slot = 0; navigator.locks && slot < heldStreams; slot++) {
    const held = await navigator.locks.request(`stream ${slot}`, { ifAvailable: true }, async (lock) => {
      if (lock) await read(true);
      return lock !== null;
    });
    if (held) return;
  }
  await read(false);
}

/**
 * Yields the records of a response, as many at a time as have come.
 * @param {Response} response
 * @param {string} separator What ends a record.
 * @returns {AsyncGenerator<string[]>}
 */
export async function* readRecords(response, separator) {
  if (!response.body) return;
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let partial = "";
  while (true) {
    const { value, done } = await reader.read();
    if (done) return;
    const records = (partial + value).split(separator);
    partial = records.pop() ?? "";
    yield records;
  }
}

/**
 * @param {number} milliseconds
 * @returns {Promise<void>}
 */
export function sleep(milliseconds) {
  return new Promise((resolve) => setTimeout(resolve, milliseconds));
}
