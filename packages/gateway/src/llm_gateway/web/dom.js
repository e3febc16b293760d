// What the views ask of the document. Whatever comes from the gateway is only ever set as text.

export function fromTemplate(id) {
  return document.getElementById(id).content.cloneNode(true);
}

/** Waits that long, and then for as long as the page is hidden. */
export async function pause(seconds) {
  await new Promise((resolve) => setTimeout(resolve, seconds * 1000));
  while (document.hidden) {
    await new Promise((resolve) => {
      document.addEventListener("visibilitychange", resolve, { once: true });
    });
  }
}
