// Reloads the images and videos that failed to load, for example while the server was down.

const MAX_ATTEMPTS = 3; // for each URL, since its file may be missing for good

const failedElements = new Set();
const attemptCounts = new Map(); // by URL

// These events do not bubble.
document.addEventListener("error", ({ target }) => failedElements.add(target), { capture: true });

/** Call this when the server has just responded. `isReconnection` tells that it did not before. */
export function reloadFailedMedia(isReconnection) {
  if (isReconnection) attemptCounts.clear();
  const urls = new Set();
  for (const element of failedElements) {
    const attribute = element instanceof SVGElement ? "href" : "src";
    const url = element.getAttribute(attribute);
    if (!url || !element.isConnected || attemptCounts.get(url) >= MAX_ATTEMPTS) continue;
    urls.add(url);
    element.removeAttribute(attribute);
    element.setAttribute(attribute, url);
  }
  for (const url of urls) attemptCounts.set(url, (attemptCounts.get(url) ?? 0) + 1);
  failedElements.clear();
}
