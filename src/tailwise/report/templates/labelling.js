"use strict";
const settings = document.querySelector("main").dataset;
const cards = [...document.querySelectorAll("article")];
const classList = document.querySelector("#classes");
const originalClasses = new Set([...classList.options].map((option) => option.value));
// By path: a label, or null for a skipped image.
let decisions = new Map();
let selectedIndex = 0;

function accessStorage(operation) {
  try {
    operation();
  } catch {
    document.querySelector("#storage-warning").hidden = false;
  }
}

function loadDecisions() {
  accessStorage(() => (decisions = new Map(JSON.parse(localStorage.getItem(settings.storageKey)))));
}

function renderDecisions() {
  for (const card of cards) {
    const label = decisions.get(card.dataset.path);
    card.dataset.state = label ? "labelled" : label === null ? "skipped" : "pending";
    const suffix = originalClasses.has(label) ? "" : " (new class)";
    const status = label ? `✓ ${label}${suffix}` : label === null ? "Skipped" : "Not labelled";
    card.querySelector(".status").textContent = status;
    for (const button of card.querySelectorAll("[data-label]")) {
      button.ariaPressed = button.dataset.label === label;
    }
  }
  const labels = [...decisions.values()].filter(Boolean);
  const listedClasses = new Set([...classList.options].map((option) => option.value));
  for (const label of new Set(labels)) {
    if (!listedClasses.has(label)) classList.append(new Option("", label));
  }
  const skippedCount = decisions.size - labels.length;
  document.querySelector("#progress").textContent =
    `${labels.length} labelled, ${skippedCount} skipped, ${cards.length - decisions.size} left`;
  document.querySelector("#save").disabled = labels.length === 0;
}

function selectCard(index, scrolls = true) {
  cards[selectedIndex].classList.remove("selected");
  selectedIndex = Math.max(0, Math.min(cards.length - 1, index));
  cards[selectedIndex].classList.add("selected");
  if (scrolls) {
    cards[selectedIndex].focus({ preventScroll: true });
    cards[selectedIndex].scrollIntoView({ block: "nearest" });
  }
}

function setLabel(targetCards, label) {
  if (targetCards.length === 0) return;
  for (const card of targetCards) decisions.set(card.dataset.path, label);
  accessStorage(() => localStorage.setItem(settings.storageKey, JSON.stringify([...decisions])));
  renderDecisions();
  selectCard(cards.indexOf(targetCards.at(-1)) + 1);
}

// Returns the existing class that differs from `text` only in case or spacing, or else `text`.
function resolveClassName(text) {
  const normalizeName = (name) => name.replace(/[\s_]+/g, "").toLowerCase();
  const names = [...classList.options].map((option) => option.value);
  if (names.includes(text)) return text;
  return names.find((name) => normalizeName(name) === normalizeName(text)) ?? text;
}

// The apostrophe keeps a spreadsheet from evaluating a cell as a formula; --labels removes it.
function encodeCell(text) {
  const escaped = /^\s*[=+\-@]/.test(text) ? `'${text}` : text;
  return `"${escaped.replaceAll('"', '""')}"`;
}

function saveManifest() {
  const groupColumns = JSON.parse(settings.groupColumns);
  const rows = [["path", "label", ...groupColumns]];
  for (const { dataset } of cards) {
    const label = decisions.get(dataset.path);
    const groupIds = JSON.parse(dataset.groupIds);
    if (label) rows.push([dataset.path, label, ...groupColumns.map((name) => groupIds[name] ?? "")]);
  }
  // Excel needs the byte order mark to read UTF-8.
  const text = "\ufeff" + rows.map((row) => row.map(encodeCell).join(",") + "\r\n").join("");
  const link = document.createElement("a");
  link.href = URL.createObjectURL(new Blob([text], { type: "text/csv" }));
  link.download = settings.manifestName;
  link.click();
}

function handleKey(event) {
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  if (event.target.matches("input")) {
    if (event.key === "Escape") selectCard(selectedIndex);
    return;
  }
  if (event.key === "Enter" && event.target.matches("button")) return;
  const card = cards[selectedIndex];
  const key = event.key.toLowerCase();
  const suggestion = card.querySelectorAll("[data-label]")[key === "enter" ? 0 : Number(key) - 1];
  if (key === "arrowdown" || key === "arrowup") {
    selectCard(selectedIndex + (key === "arrowdown" ? 1 : -1));
  } else if (event.repeat) return; // a held key must not label images unseen
  else if (suggestion) setLabel([card], suggestion.dataset.label);
  else if (key === "s") setLabel([card], null);
  else if (key === "c") card.querySelector("input").focus();
  else return;
  event.preventDefault();
}

document.addEventListener("keydown", handleKey);
document.addEventListener("click", ({ target }) => {
  const card = target.closest("article");
  const button = target.closest("[data-label], .skip");
  if (button) setLabel([card], button.dataset.label ?? null);
  else if (card && !target.closest("form")) selectCard(cards.indexOf(card), false);
});
document.addEventListener("submit", (event) => {
  event.preventDefault();
  const input = event.target.querySelector("input");
  const text = input.value.trim();
  const card = event.target.closest("article");
  const sectionCards = [...event.target.closest("section").querySelectorAll("article")];
  const pendingCards = sectionCards.filter(({ dataset }) => dataset.state === "pending");
  input.value = "";
  if (text) setLabel(card ? [card] : pendingCards, resolveClassName(text));
});
document.querySelector("#save").addEventListener("click", saveManifest);
// Another tab of this page has changed the labels.
addEventListener("storage", () => {
  loadDecisions();
  renderDecisions();
});

loadDecisions();
renderDecisions();
if (cards.length > 0) {
  selectCard(cards.findIndex(({ dataset }) => dataset.state === "pending"), decisions.size > 0);
}
