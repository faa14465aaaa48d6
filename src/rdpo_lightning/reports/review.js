// The review page of an audit. User text enters the document only as text nodes.

const PAGE_SIZE = 20;
const getElement = (id) => document.getElementById(id);
const formatCount = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

/** The decisions on one data set, by pair key. Each is its own localStorage item, so tabs can share them. */
class DecisionStore {
  #prefix;
  #onStorageError;
  #entries = new Map();

  constructor(datasetHash, onStorageError) {
    // All file: pages may share one localStorage.
    this.#prefix = `rdpo-review:${datasetHash}:`;
    this.#onStorageError = onStorageError;
    this.#accessStorage((storage) => {
      for (const [name, value] of Object.entries(storage)) this.readItem(name, value);
      // Storage that is readable can still be full or read-only.
      storage.setItem("rdpo-review-probe", "1");
      storage.removeItem("rdpo-review-probe");
    });
  }

  #accessStorage(callback) {
    try {
      callback(localStorage);
    } catch {
      this.#onStorageError();
    }
  }

  /** Update the entry for a localStorage item, if it belongs to this data set. A null value deletes it. */
  readItem(name, value) {
    if (!name?.startsWith(this.#prefix)) return;
    const key = name.slice(this.#prefix.length);
    if (value === null) this.#entries.delete(key);
    else this.#entries.set(key, JSON.parse(value));
  }

  /** Return the entries, each {key, row, identity, decision}, in row order. */
  listEntries() {
    return [...this.#entries.values()].sort((first, second) => first.row - second.row);
  }

  getDecision({ key }) {
    return this.#entries.get(key)?.decision;
  }

  /** Store "keep", "flip" or "drop" for a pair or an entry. An undefined decision deletes it. */
  setDecision({ key, row, identity }, decision) {
    const name = this.#prefix + key;
    const value = decision ? JSON.stringify({ key, row, identity, decision }) : null;
    this.readItem(name, value);
    this.#accessStorage((storage) => (value ? storage.setItem(name, value) : storage.removeItem(name)));
  }
}

const { dataset_hash: datasetHash, pairs } = JSON.parse(getElement("audit-data").textContent);
for (const pair of pairs) {
  pair.key = [pair.row, pair.responses, pair.pair_hash].join(":");
  pair.searchText = [pair.id ?? "", pair.prompt, pair.chosen, pair.rejected].join("\n").toLowerCase();
}
const pairKeys = new Set(pairs.map((pair) => pair.key));
const store = new DecisionStore(datasetHash, () => (getElement("storage-warning").hidden = false));
const undoStack = [];
// A decision does not filter these again, so that no pair moves during a review.
let matchingPairs = [];
let currentIndex = 0;
// The card of each pair on the current page, by its index in `matchingPairs`.
let cards = new Map();

// Filtering

function getState(pair) {
  return store.getDecision(pair) ?? (pair.reviewed ? "reviewed" : "undecided");
}

function applyFilters() {
  const order = getElement("order").value;
  const query = getElement("search").value.trim().toLowerCase();
  const state = getElement("decision").value;
  const rater = getElement("rater")?.value;
  const minProbability = Number(getElement("minimum")?.value ?? 0) / 100;
  const direction = order === "row" ? 1 : -1;
  matchingPairs = pairs
    .filter((pair) => pair.searchText.includes(query))
    .filter((pair) => !state || getState(pair) === state)
    .filter((pair) => !rater || pair.rater === rater)
    .filter((pair) => !minProbability || pair.p_wrong >= minProbability)
    .sort((first, second) => direction * (first[order] - second[order]));
  currentIndex = 0;
  cards = new Map();
}

function listUnlistedEntries() {
  return store.listEntries().filter((entry) => !pairKeys.has(entry.key));
}

// Rendering

function formatProbability(probability) {
  if (probability > 0 && probability < 0.01) return "<1%";
  if (probability > 0.99) return ">99%";
  return `${Math.round(100 * probability)}%`;
}

function createCard(pair, index) {
  const card = getElement("pair-template").content.firstElementChild.cloneNode(true);
  const summary = [pair.source ? `${pair.source}, row ${pair.source_row}` : `Row ${pair.row}`];
  if (pair.p_wrong != null) summary.push(`${formatProbability(pair.p_wrong)} likely wrong`);
  card.querySelector(".summary").textContent = summary.join(" · ");
  const details = [
    pair.id != null && `id ${pair.id}`,
    pair.rater && `rater ${pair.rater}`,
    `uncertainty ${pair.uncertainty.toFixed(2)}`,
    pair.reviewed && "reviewed earlier",
    pair.truncated && "scored on truncated text",
    pair.flipped && "flipped by --data.corruption",
  ];
  for (const textContent of details.filter(Boolean)) {
    const detail = Object.assign(document.createElement("bdi"), { textContent });
    card.querySelector(".details").append(" · ", detail);
  }
  for (const field of ["prompt", "chosen", "rejected"]) {
    card.querySelector(`.${field}`).textContent = pair[field];
  }
  card.dataset.row = pair.row;
  card.addEventListener("click", ({ target }) => {
    currentIndex = index;
    // A click on the pressed button clears the decision.
    if (target.matches("button")) recordDecision(target.ariaPressed === "true" ? undefined : target.value);
    renderReview();
  });
  return card;
}

function renderPage() {
  const pageIndex = Math.floor(currentIndex / PAGE_SIZE);
  const pageCount = Math.ceil(matchingPairs.length / PAGE_SIZE);
  const start = pageIndex * PAGE_SIZE;
  const pagePairs = matchingPairs.slice(start, start + PAGE_SIZE);
  cards = new Map(pagePairs.map((pair, offset) => [start + offset, createCard(pair, start + offset)]));
  getElement("pairs").replaceChildren(...cards.values());
  getElement("matches").textContent = `Showing ${formatCount(matchingPairs.length, "pair")}.`;
  getElement("pagination").hidden = pageCount < 2;
  getElement("page-number").textContent = `${pageIndex + 1} of ${pageCount}`;
  getElement("previous-page").disabled = pageIndex === 0;
  getElement("next-page").disabled = pageIndex === pageCount - 1;
}

function renderReview() {
  if (!cards.has(currentIndex)) renderPage();
  for (const [index, card] of cards) {
    const state = getState(matchingPairs[index]);
    card.dataset.decision = state;
    card.ariaCurrent = index === currentIndex;
    for (const button of card.querySelectorAll("button")) button.ariaPressed = button.value === state;
  }
  const entries = store.listEntries();
  const counts = ["keep", "flip", "drop"].map(
    (decision) => `${entries.filter((entry) => entry.decision === decision).length} ${decision}`,
  );
  getElement("progress").textContent = `${formatCount(entries.length, "decision")}: ${counts.join(", ")}`;
  const unlistedCount = listUnlistedEntries().length;
  getElement("unlisted").hidden = unlistedCount === 0;
  getElement("unlisted-count").textContent = formatCount(unlistedCount, "decision");
  getElement("download").disabled = entries.length === 0;
  getElement("undo").disabled = undoStack.length === 0;
  getElement("previous").disabled = currentIndex === 0;
  getElement("next").disabled = currentIndex >= matchingPairs.length - 1;
}

// Actions

function selectPair(index) {
  currentIndex = Math.max(0, Math.min(index, matchingPairs.length - 1));
  renderReview();
  cards.get(currentIndex)?.focus({ preventScroll: true });
  cards.get(currentIndex)?.scrollIntoView();
}

function selectPage(offset) {
  selectPair((Math.floor(currentIndex / PAGE_SIZE) + offset) * PAGE_SIZE);
}

function recordDecision(decision) {
  const pair = matchingPairs[currentIndex];
  undoStack.push({ pair, decision: store.getDecision(pair) });
  store.setDecision(pair, decision);
}

function isInViewport(card) {
  const { top, bottom } = card.getBoundingClientRect();
  return bottom > 0 && top < Math.min(innerHeight, getElement("toolbar").getBoundingClientRect().top);
}

/** Decide on the current pair and select the next. If it is outside the viewport, only select a visible one. */
function decideAndAdvance(decision) {
  const visibleIndices = [...cards.keys()].filter((index) => isInViewport(cards.get(index)));
  if (visibleIndices.includes(currentIndex)) {
    recordDecision(decision);
    selectPair(currentIndex + 1);
  } else {
    selectPair(visibleIndices[0] ?? currentIndex);
  }
}

function undoDecision() {
  if (undoStack.length === 0) return;
  const { pair, decision } = undoStack.pop();
  store.setDecision(pair, decision);
  if (!matchingPairs.includes(pair)) {
    for (const filter of getElement("filters").elements) if (filter.id !== "order") filter.value = "";
    applyFilters();
  }
  selectPair(matchingPairs.indexOf(pair));
}

function downloadDecisions() {
  // `identity` stays JSON text, because parsing it would round an integer id above 2^53.
  const lines = store
    .listEntries()
    .map(({ identity, decision }) => `${identity.slice(0, -1)}, "decision": "${decision}"}\n`);
  const href = URL.createObjectURL(new Blob(lines, { type: "application/jsonl" }));
  Object.assign(document.createElement("a"), { href, download: "decisions.jsonl" }).click();
}

function discardUnlistedDecisions() {
  const entries = listUnlistedEntries();
  if (!confirm(`Discard ${formatCount(entries.length, "decision")}? This cannot be undone.`)) return;
  for (const entry of entries) store.setDecision(entry, undefined);
  renderReview();
}

// Events

const selectNextPair = () => selectPair(currentIndex + 1);
const selectPreviousPair = () => selectPair(currentIndex - 1);
const DECISION_KEYS = {
  k: () => decideAndAdvance("keep"),
  f: () => decideAndAdvance("flip"),
  d: () => decideAndAdvance("drop"),
  u: undoDecision,
};
const NAVIGATION_KEYS = {
  n: selectNextPair,
  arrowright: selectNextPair,
  p: selectPreviousPair,
  arrowleft: selectPreviousPair,
};
const BUTTON_ACTIONS = {
  next: selectNextPair,
  previous: selectPreviousPair,
  "next-page": () => selectPage(1),
  "previous-page": () => selectPage(-1),
  undo: undoDecision,
  download: downloadDecisions,
  discard: discardUnlistedDecisions,
};

function handleKey(event) {
  if (event.ctrlKey || event.metaKey || event.altKey || event.isComposing) return;
  const key = event.key.toLowerCase();
  let action = NAVIGATION_KEYS[key];
  if (!event.repeat) action ??= DECISION_KEYS[key]; // A held key must not decide on unread pairs.
  if (event.target.closest("#filters")) action = key === "enter" ? () => selectPair(currentIndex) : undefined;
  if (!action) return;
  event.preventDefault();
  action();
}

function addEventListeners() {
  for (const [id, action] of Object.entries(BUTTON_ACTIONS)) getElement(id).addEventListener("click", action);
  document.addEventListener("keydown", handleKey);
  const filters = getElement("filters");
  let isUsingPointer = false;
  filters.addEventListener("pointerdown", () => (isUsingPointer = true));
  filters.addEventListener("keydown", () => (isUsingPointer = false));
  filters.addEventListener("input", ({ target }) => {
    applyFilters();
    renderReview();
    // A focused menu would take the next decision key as the first letter of an option.
    if (isUsingPointer && target.matches("select")) target.blur();
  });
  addEventListener("storage", ({ key, newValue }) => {
    store.readItem(key, newValue);
    renderReview();
  });
}

const raters = [...new Set(pairs.map((pair) => pair.rater).filter(Boolean))];
raters.sort(new Intl.Collator("en", { numeric: true }).compare);
getElement("rater")?.append(...raters.map((rater) => new Option(rater, rater)));
addEventListeners();
applyFilters();
currentIndex = Math.max(0, matchingPairs.findIndex((pair) => getState(pair) === "undecided"));
renderReview();
