// Table controls and copy buttons. The pages are complete without JavaScript.

const COPY_FEEDBACK_MILLISECONDS = 2000;
// A shorter table has no filter.
const MIN_FILTERED_ROWS = 4;

function createElement(tagName, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tagName), properties);
  element.append(...children);
  return element;
}

// The state is kept in the history entry, so that it survives Back and a reload.
const loadState = (key) => history.state?.[key];
const saveState = (key, value) => history.replaceState({ ...history.state, [key]: value }, "");

function sortByColumn(header, order) {
  const body = header.closest("table").tBodies[0];
  for (const sibling of header.parentElement.cells) sibling.ariaSort = null;
  header.ariaSort = order;

  const getCell = (row) => row.cells[header.cellIndex];
  const getText = (row) => (getCell(row).querySelector("a") ?? getCell(row)).textContent;
  const compareText = (left, right) => getText(left).localeCompare(getText(right), "en", { numeric: true });
  const compareValues = (left, right) => getCell(left).dataset.value - getCell(right).dataset.value;
  const isText = header.dataset.sort === "text";
  const { present = [], absent = [] } = Object.groupBy(body.rows, (row) =>
    isText || "value" in getCell(row).dataset ? "present" : "absent",
  );
  const sign = order === "ascending" ? 1 : -1;
  present.sort((left, right) => sign * (isText ? compareText : compareValues)(left, right));
  body.append(...present, ...absent);
}

function addSorting(table, tableIndex) {
  const key = `sort ${tableIndex}`;
  for (const header of table.querySelectorAll("th[data-sort]")) {
    const button = createElement("button", {}, ...header.childNodes);
    button.addEventListener("click", () => {
      const isAscending = header.ariaSort ? header.ariaSort === "descending" : header.dataset.sort !== "high";
      sortByColumn(header, isAscending ? "ascending" : "descending");
      saveState(key, { columnIndex: header.cellIndex, order: header.ariaSort });
    });
    header.append(button);
    if (loadState(key)?.columnIndex === header.cellIndex) sortByColumn(header, loadState(key).order);
  }
}

function addBudgetButtons(container, onChange) {
  const panels = [...container.querySelectorAll("[data-panel]")];
  if (panels.length < 2) return;
  const key = `budget ${container.dataset.controls}`;
  const buttons = new Map();
  const showPanel = (name) => {
    for (const panel of panels) {
      panel.hidden = panel.dataset.panel !== name;
      buttons.get(panel).ariaPressed = !panel.hidden;
    }
  };
  for (const panel of panels.toSorted((left, right) => left.dataset.order - right.dataset.order)) {
    const button = createElement("button", {}, panel.dataset.panel);
    button.addEventListener("click", () => {
      showPanel(panel.dataset.panel);
      saveState(key, panel.dataset.panel);
      onChange();
    });
    buttons.set(panel, button);
    panel.querySelector("h3").className = "visually-hidden";
  }
  const group = createElement("div", { className: "budgets", role: "group", ariaLabel: "Label budget" });
  group.append(createElement("span", {}, "Labels"), createElement("div", {}, ...buttons.values()));
  container.querySelector(".controls").prepend(group);
  showPanel((panels.find((panel) => panel.dataset.panel === loadState(key)) ?? panels[0]).dataset.panel);
}

const normalizeName = (text) => text.toLowerCase().replace(/[\p{Dash}_]/gu, "");

/** Commas separate alternatives. A row matches an alternative if its name has each of the words. */
function matchesQuery(name, query) {
  const alternatives = normalizeName(query).split(",").filter((alternative) => alternative.trim());
  const compactName = normalizeName(name).replace(/\s/g, "");
  const hasAllWords = (alternative) => alternative.split(/\s+/).every((word) => compactName.includes(word));
  return alternatives.length === 0 || alternatives.some(hasAllWords);
}

/** Returns a function that applies the filter again. */
function addFilter(container) {
  const rows = [...container.querySelectorAll("tr[data-name]")];
  if (new Set(rows.map((row) => row.dataset.name)).size < MIN_FILTERED_ROWS) return () => {};
  const key = `filter ${container.dataset.controls}`;
  const input = createElement("input", { type: "search", placeholder: "match, teacher", autocomplete: "off" });
  const status = createElement("p", { className: "filter-status", role: "status" });
  const applyFilter = () => {
    const matches = new Set(rows.filter((row) => matchesQuery(row.dataset.name, input.value)));
    for (const row of rows) row.hidden = !matches.has(row) && !row.classList.contains("control");
    const hasVisibleMatch = [...matches].some((row) => !row.closest("[data-panel][hidden]"));
    const scope = matches.size ? " at this budget" : "";
    status.textContent = hasVisibleMatch ? "" : `No method matches “${input.value.trim()}”${scope}.`;
  };
  input.value = loadState(key) ?? "";
  input.addEventListener("input", () => {
    applyFilter();
    saveState(key, input.value);
  });
  container.querySelector(".controls").append(createElement("label", {}, createElement("span", {}, "Filter"), input));
  container.querySelector(".controls").after(status);
  return applyFilter;
}

function showGains(container, reference) {
  for (const element of container.querySelectorAll("[data-gain]")) {
    const gain = reference.gains[element.dataset.gain];
    element.replaceChildren();
    delete element.dataset.value;
    if (!gain) continue;
    const [mean, interval, direction, value] = gain;
    element.dataset.value = value;
    element.append(createElement("span", { className: `gain ${direction}` }, mean), " ");
    element.append(createElement("span", { className: "interval" }, interval));
  }
  container.querySelector("[data-reference-title]").textContent = reference.title;
}

function addReferenceMenu(container) {
  const script = container.querySelector("script[type='application/json']");
  if (!script) return;
  const key = `reference ${container.dataset.controls}`;
  const references = JSON.parse(script.textContent);
  const select = createElement("select", { autocomplete: "off" }, ...references.map(({ title }) => new Option(title)));
  select.addEventListener("change", () => {
    showGains(container, references[select.selectedIndex]);
    saveState(key, references[select.selectedIndex].title);
  });
  const savedIndex = references.findIndex(({ title }) => title === loadState(key));
  if (savedIndex > 0) showGains(container, references[(select.selectedIndex = savedIndex)]);
  const label = createElement("label", {}, createElement("span", {}, "Gains against"), select);
  container.querySelector(".controls").append(label);
}

function addCopyButton(container) {
  const code = container.querySelector("code");
  const button = createElement("button", { className: "copy", ariaLive: "polite" }, "Copy");
  button.addEventListener("click", async () => {
    try {
      await navigator.clipboard.writeText(code.textContent);
      button.textContent = "Copied";
    } catch {
      // The clipboard is unavailable over plain HTTP.
      getSelection().selectAllChildren(code);
      button.textContent = "Selected";
    }
    setTimeout(() => (button.textContent = "Copy"), COPY_FEEDBACK_MILLISECONDS);
  });
  container.prepend(button);
}

/** Without this, a line could break between the hyphens of a flag. */
function preventBreaksInArguments(code) {
  const wrapToken = (token) => (token.trim() ? createElement("span", { className: "argument" }, token) : token);
  code.replaceChildren(...code.textContent.split(/(\s+)/).map(wrapToken));
}

for (const container of document.querySelectorAll("[data-controls]")) {
  const applyFilter = addFilter(container);
  addBudgetButtons(container, applyFilter);
  addReferenceMenu(container);
  applyFilter();
}
document.querySelectorAll("table").forEach(addSorting);
document.querySelectorAll("[data-copy]").forEach(addCopyButton);
document.querySelectorAll(".code.command code").forEach(preventBreaksInArguments);

/** A table that fits needs no scroll container. A wider one gets a hint, and its height for the header's animation. */
function observeOverflow(container) {
  const table = container.firstElementChild;
  const hint = createElement("p", { className: "scroll-hint", hidden: true }, "Scroll sideways for more columns →");
  container.before(hint);
  const observer = new ResizeObserver(() => {
    const isOverflowing = table.offsetWidth > container.clientWidth + 1;
    container.dataset.overflow = isOverflowing;
    container.style.setProperty("--table-height", `${table.offsetHeight}px`);
    hint.hidden = !isOverflowing;
  });
  observer.observe(table);
  observer.observe(container);
}

document.querySelectorAll(".scroll-container").forEach(observeOverflow);
