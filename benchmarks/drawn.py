"""Wait in the browser for a cell's picture, at no cost to the work that is being timed.

Asking Playwright again and again would take much of a core, which the kernel or the page needs.
"""

_APPEARS = """(cell, selector) => new Promise((resolve, reject) => {
  const observer = new MutationObserver(look);
  const timer = setTimeout(() => reject(Error(`Nothing was drawn: ${cell.innerText}`)), 300_000);
  function look() {
    if (!cell.querySelector(selector)) return;
    observer.disconnect();
    clearTimeout(timer);
    resolve();
  }
  observer.observe(cell, { childList: true, subtree: true });
  look();
})"""


def wait_for(cell, selector):
    cell.evaluate(_APPEARS, selector)
