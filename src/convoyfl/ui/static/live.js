// Keeps the page current: fetches it again, and changes only the nodes that differ. So a selection,
// a tooltip, an open traceback or a half-typed search outlives each refresh.

const banner = document.getElementById("banner");

function patch(old, fresh) {
  if (old.nodeName !== fresh.nodeName || old.id !== fresh.id) return old.replaceWith(fresh);
  if (old.isEqualNode(fresh)) return;
  if (old.nodeType !== Node.ELEMENT_NODE) {
    old.nodeValue = fresh.nodeValue;
    return;
  }
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (name === "open" || value === old.getAttribute(name)) continue;
    if (value === null) old.removeAttribute(name);
    else old.setAttribute(name, value);
  }
  const wanted = [...fresh.childNodes];
  wanted.forEach((child, index) => {
    // A node with an id is matched by it, wherever it has moved to.
    const same = child.id && old.querySelector(`:scope > #${child.id}`);
    const here = old.childNodes[index] ?? null;
    if (same && same !== here) old.insertBefore(same, here);
    if (same || (here && !here.id && !child.id)) patch(same || here, child);
    else old.insertBefore(child, here);
  });
  while (old.childNodes.length > wanted.length) old.lastChild.remove();
}

function warn(text) {
  banner.textContent = text && `${text} What you see may be out of date. Trying again.`;
  document.body.classList.toggle("stale", Boolean(text));
}

async function refresh() {
  const slow = setTimeout(() => banner.textContent || warn("The Director is slow to answer."), 5000);
  try {
    const response = await fetch(location.href);
    const page = new DOMParser().parseFromString(await response.text(), "text/html");
    if (response.ok) {
      patch(document.querySelector("main"), page.querySelector("main"));
      document.title = page.title;
      warn("");
    } else if (!document.getElementById("problem")) {
      warn((page.getElementById("problem") ?? page.body).textContent.trim());
    }
  } catch {
    warn("The dashboard does not answer. Is `convoy ui` still running?");
  } finally {
    clearTimeout(slow);
  }
}

(async () => {
  for (let took = 0; ; ) {
    // A page that is costly to make is asked for less often.
    await new Promise((resume) => setTimeout(resume, Math.min(1000 + 2 * took, 5000)));
    if (document.hidden) continue;
    const started = performance.now();
    await refresh();
    took = performance.now() - started;
  }
})();
