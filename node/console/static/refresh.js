// Keeps a page current by replacing each [data-live] element whose markup has changed on the
// server. Scroll position, open details and typed values are retained.
const { pageUrl } = document.body.dataset;
// Back and Reload then fetch the page, instead of repeating a form's submission.
if (pageUrl) history.replaceState(null, "", pageUrl + location.hash);
addEventListener("pageshow", (event) => event.persisted && location.reload());

document.querySelector("#values [role=alert]")?.scrollIntoView({ block: "center" });

const REQUEST_TIMEOUT_MS = 20_000;
const listLiveElements = (root) => [...root.querySelectorAll("[data-live]")];
const markupById = new Map(listLiveElements(document).map((item) => [item.id, item.outerHTML]));
let refreshSeconds = Number(document.body.dataset.refreshSeconds);
let timer;

function isBeingEdited(element) {
  const inputs = [...element.querySelectorAll(".entry input:not([type=hidden], [type=checkbox])")];
  return inputs.some((input) => input.value || input === document.activeElement);
}

function showWarning(text) {
  const warning = document.getElementById("refresh-warning");
  warning.textContent = text;
  warning.hidden = !text;
}

async function refreshPage() {
  const response = await fetch(location.href, {
    headers: { "X-Refresh": "1" },
    signal: AbortSignal.timeout(REQUEST_TIMEOUT_MS),
  });
  if (response.redirected && isBeingEdited(document.body)) {
    return showWarning("Your session has ended. Press “Save values” to log in and keep them.");
  }
  if (response.redirected || [404, 410].includes(response.status)) return location.reload();
  if (!response.ok) throw new Error(`Status ${response.status}`);
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  for (const element of listLiveElements(page)) {
    const current = document.getElementById(element.id);
    if (current && markupById.get(element.id) !== element.outerHTML && !isBeingEdited(current)) {
      markupById.set(element.id, element.outerHTML);
      current.replaceWith(element);
    }
  }
  // The token changes if the user logs in again in another tab.
  for (const input of document.getElementsByName("csrf")) {
    input.value = page.querySelector("[name=csrf]").value;
  }
  refreshSeconds = Number(page.body.dataset.refreshSeconds);
  showWarning("");
}

async function runRefresh() {
  if (!document.hidden) {
    await refreshPage().catch(() =>
      showWarning("The node does not answer, so this page may be outdated."),
    );
  }
  scheduleRefresh();
}

function scheduleRefresh() {
  clearTimeout(timer);
  timer = setTimeout(runRefresh, 1000 * refreshSeconds);
}

if (refreshSeconds) {
  scheduleRefresh();
  document.addEventListener("visibilitychange", runRefresh);
}
