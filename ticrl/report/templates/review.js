// File and class names are untrusted, so they reach the document only through `textContent`.
const getElement = (id) => document.getElementById(id);
const content = JSON.parse(getElement("content").textContent);
const { pages, classes, images } = content;
const STORAGE_KEY = `ticrl-review-${content.id}`;
const CLASS_KEYS = [..."1234567890"];
const EXCLUDED = -1;

// `history` has one [page ID, class index or EXCLUDED] per decision. A page's last entry applies.
let history = [];
let position = 0;
let isSaved = false;

const getPageId = (page) => `${page.digest}-${page.page}`;
const findClass = (name) => classes.findIndex((entry) => entry.name === name);
const findPage = (id) => pages.findIndex((page) => getPageId(page) === id);
const formatPercent = (fraction) => `${Math.round(100 * fraction)}%`;

function createElement(tag, ...children) {
  const element = document.createElement(tag);
  element.append(...children);
  return element;
}

function loadProgress() {
  try {
    const stored = JSON.parse(localStorage.getItem(STORAGE_KEY));
    if (stored) {
      ({ history, isSaved } = stored);
      position = Math.max(0, findPage(stored.pageId));
    }
  } catch {
    getElement("storage-warning").hidden = false;
  }
}

function storeProgress() {
  try {
    const pageId = pages[position] && getPageId(pages[position]);
    localStorage.setItem(STORAGE_KEY, JSON.stringify({ history, isSaved, pageId }));
  } catch {
    getElement("storage-warning").hidden = false;
  }
}

function showPage(index) {
  position = Math.min(Math.max(index, 0), pages.length - 1);
  getElement("filter").value = "";
  getElement("viewer").scrollTo(0, 0);
  storeProgress();
  render();
}

function recordDecision(classIndex) {
  history.push([getPageId(pages[position]), classIndex]);
  isSaved = false;
  const decisions = new Map(history);
  const pending = [...pages.keys()].filter((index) => !decisions.has(getPageId(pages[index])));
  showPage(pending.find((index) => index > position) ?? pending[0] ?? position);
}

function undoDecision() {
  isSaved = false;
  showPage(findPage(history.pop()[0]));
}

function getAction(page, classIndex) {
  if (classIndex === EXCLUDED) return "exclude";
  if (!page.label) return "label";
  return classes[classIndex].name === page.label ? "confirm" : "relabel";
}

function saveCorrections() {
  const decisions = new Map(history);
  const rows = pages
    .filter((page) => decisions.has(getPageId(page)))
    .map((page) => {
      const classIndex = decisions.get(getPageId(page));
      const labelCell = classes[classIndex]?.cell ?? "";
      return `${[page.path_cell, page.page, labelCell, getAction(page, classIndex), page.digest]}\n`;
    });
  // Excel reads UTF-8 only after a byte-order mark.
  const blob = new Blob(["\ufeff", content.earlier_csv, ...rows], { type: "text/csv" });
  const link = { href: URL.createObjectURL(blob), download: "corrections.csv" };
  Object.assign(createElement("a"), link).click();
  isSaved = true;
  storeProgress();
  render();
}

function filterClasses() {
  const query = getElement("filter").value.trim().toLowerCase();
  const names = classes.map(({ name }) => name.toLowerCase());
  const matches = [...names.keys()].filter((index) => names[index].includes(query));
  const bestMatch =
    matches.find((index) => names[index] === query) ??
    matches.find((index) => names[index].startsWith(query)) ??
    matches[0];
  return { matches, bestMatch: query ? bestMatch : undefined };
}

const groups = [];
for (const [index, page] of pages.entries()) {
  const title = `${page.label || "(unlabeled)"} → ${page.suggested_label}`;
  if (groups.at(-1)?.title !== title) {
    const counter = createElement("small");
    const button = createElement("button", createElement("span", title), counter);
    button.onclick = () => showPage(index);
    getElement("groups").append(button);
    groups.push({ title, button, counter, pages: [] });
  }
  groups.at(-1).pages.push(page);
}

const classButtons = classes.map(({ name }, index) => {
  const button = createElement("button", createElement("kbd", CLASS_KEYS[index] ?? ""), " ", name);
  button.onclick = () => recordDecision(index);
  getElement("classes").append(button);
  return button;
});

function render() {
  const decisions = new Map(history);
  Object.assign(getElement("progress"), { max: pages.length || 1, value: decisions.size });
  getElement("status").textContent =
    `${decisions.size} of ${pages.length} reviewed` +
    (content.earlier_count ? `, plus ${content.earlier_count} earlier` : "") +
    (decisions.size && !isSaved ? " (not saved to a file yet)" : "");
  getElement("undo").disabled = !history.length;
  getElement("save").disabled = !decisions.size && !content.earlier_count;
  getElement("review").hidden = !pages.length;
  getElement("empty").hidden = pages.length > 0;
  if (pages.length) renderPage(pages[position], decisions);
}

function renderPage(page, decisions) {
  const classIndex = decisions.get(getPageId(page));
  const texts = {
    position: `${position + 1} / ${pages.length}`,
    path: `${page.path}, page ${page.page}${page.split && ` (${page.split})`}`,
    label: page.label,
    suggestion: page.suggested_label,
    estimate: page.label
      ? `Probability that the label is wrong: ${formatPercent(page.probability)}`
      : `No label. Probability of the suggestion: ${formatPercent(page.probability)}`,
    decision:
      classIndex === undefined
        ? ""
        : `Decision: ${getAction(page, classIndex)} ${classes[classIndex]?.name ?? ""}`,
  };
  for (const [id, text] of Object.entries(texts)) getElement(id).textContent = text;
  if (images) getElement("image").src = images[position];
  getElement("image").hidden = getElement("zoom").hidden = !images;
  getElement("no-image").hidden = Boolean(images);
  getElement("confirm").disabled = !page.label;
  for (const group of groups) {
    const reviewed = group.pages.filter((member) => decisions.has(getPageId(member)));
    group.counter.textContent = `${reviewed.length}/${group.pages.length}`;
    group.button.ariaCurrent = String(group.pages.includes(page));
  }
  const { matches, bestMatch } = filterClasses();
  for (const [index, button] of classButtons.entries()) {
    button.hidden = !matches.includes(index);
    button.ariaCurrent = String(index === (bestMatch ?? classIndex));
  }
}

const toggleZoom = () => getElement("viewer").classList.toggle("zoomed");
// Element ID -> [key, click handler].
const COMMANDS = {
  confirm: ["c", () => recordDecision(findClass(pages[position].label))],
  accept: ["a", () => recordDecision(findClass(pages[position].suggested_label))],
  exclude: ["x", () => recordDecision(EXCLUDED)],
  filter: ["r", () => getElement("filter").focus()],
  undo: ["u", undoDecision],
  save: ["s", saveCorrections],
  zoom: ["z", toggleZoom],
  previous: ["arrowleft", () => showPage(position - 1)],
  next: ["arrowright", () => showPage(position + 1)],
};
const elementsByKey = new Map(CLASS_KEYS.map((key, index) => [key, classButtons[index]]));
for (const [id, [key, handler]] of Object.entries(COMMANDS)) {
  getElement(id).onclick = handler;
  elementsByKey.set(key, getElement(id));
}
getElement("image").onclick = toggleZoom;
getElement("filter").oninput = render;

function handleFilterKey(event) {
  const { bestMatch } = filterClasses();
  const selectsClass = event.key === "Enter" && bestMatch !== undefined;
  if (!selectsClass && event.key !== "Escape") return;
  event.target.blur();
  if (selectsClass) recordDecision(bestMatch);
  else showPage(position);
}

addEventListener("keydown", (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey || event.isComposing) return;
  if (event.target === getElement("filter")) return handleFilterKey(event);
  const element = elementsByKey.get(event.key?.toLowerCase());
  if (!element || (!pages.length && element.id !== "save")) return;
  event.preventDefault();
  // A key that is held down must not decide on pages that the reviewer has not seen.
  if (!event.repeat || event.key.startsWith("Arrow")) element.click();
});

// Another tab with the same review has stored a decision.
addEventListener("storage", (event) => {
  if (event.key !== STORAGE_KEY) return;
  loadProgress();
  render();
});

loadProgress();
render();
