"use strict";

// Okabe and Ito's colours, which stay apart for colour-blind readers.
const COLOURS = ["#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#999933", "#7f7f7f"];
const LEGEND_ROW_PIXELS = 20;

// Plotly interprets some HTML in labels, and a label can hold a user's text.
function escapeText(key, value) {
  if (typeof value !== "string") return value;
  return value.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
}

// Of two labels that would overprint, the earlier one stays. Hovering and zooming show the other.
function hideOverlappingLabels(element) {
  const shown = [];
  for (const label of element.querySelectorAll(".textpoint text")) {
    const a = label.getBoundingClientRect();
    const overlaps = (b) => a.left < b.right && b.left < a.right && a.top < b.bottom && b.top < a.bottom;
    const isHidden = shown.some(overlaps);
    label.style.visibility = isHidden ? "hidden" : "";
    if (!isHidden) shown.push(a);
  }
}

function draw(element) {
  const { data, layout } = JSON.parse(element.querySelector("script").textContent, escapeText);
  const theme = getComputedStyle(document.documentElement);
  const [ink, rule] = ["--ink", "--rule"].map((name) => theme.getPropertyValue(name));
  for (const axis of [layout.xaxis, layout.yaxis]) {
    Object.assign(axis, { automargin: true, gridcolor: rule, zerolinecolor: rule });
  }
  for (const series of data) {
    if (series.error_x) series.error_x.color = ink;
  }
  const longNames = data.filter((series) => series.name?.length > 22).length;
  const look = {
    height: 290 + LEGEND_ROW_PIXELS * longNames,
    margin: { l: 10, r: 14, t: 12, b: 44 },
    colorway: COLOURS,
    barmode: "stack",
    hovermode: "closest",
    font: { color: ink, family: "system-ui, sans-serif", size: 12 },
    paper_bgcolor: "transparent",
    plot_bgcolor: "transparent",
    legend: { orientation: "h", y: 1.02, yanchor: "bottom", traceorder: "normal", maxheight: 0.6 },
  };
  element.style.height = `${layout.height ?? look.height}px`; // or a resize may collapse it
  Plotly.newPlot(element, data, { ...look, ...layout }, { responsive: true, displayModeBar: false });
  element.on("plotly_afterplot", () => hideOverlappingLabels(element));
  hideOverlappingLabels(element);
}

function drawWithin(root, selector) {
  root.querySelectorAll(`${selector}:not(.js-plotly-plot)`).forEach(draw);
}

function sortBy(heading) {
  const body = heading.closest("table").tBodies[0];
  const sign = heading.ariaSort === "ascending" ? -1 : 1;
  for (const other of heading.parentElement.cells) other.ariaSort = null;
  heading.ariaSort = sign > 0 ? "ascending" : "descending";
  const keyOf = (row) => {
    const cell = row.cells[heading.cellIndex];
    return cell.dataset.value ?? cell.textContent;
  };
  const order = (a, b) => {
    if (a === "" || b === "") return (a === "") - (b === ""); // blanks stay last
    return sign * (Number.isNaN(a - b) ? a.localeCompare(b, "en", { numeric: true }) : a - b);
  };
  body.append(...[...body.rows].sort((a, b) => order(keyOf(a), keyOf(b))));
}

let packedSections;

async function unpack(details) {
  const packed = document.getElementById("packed");
  if (!packed || details.children.length > 1) return;
  if (!packedSections) {
    const bytes = Uint8Array.from(atob(packed.textContent), (each) => each.charCodeAt(0));
    const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
    packedSections = new Response(stream).json();
  }
  const html = (await packedSections)[details.id];
  if (html && details.children.length === 1) details.insertAdjacentHTML("beforeend", html);
}

// The other sections are closed, so that nothing on the screen belongs to another job.
function showOnly(hash) {
  const details = document.getElementById(decodeURIComponent(hash.slice(1)));
  if (!(details instanceof HTMLDetailsElement)) return;
  for (const other of document.querySelectorAll("details[open]")) other.open = other === details;
  details.open = true;
  details.scrollIntoView();
}

// Folded charts are drawn when they are opened, so that a long sweep loads quickly.
drawWithin(document, "main > .gallery .chart");
drawWithin(document, "details[open] .chart");
document.addEventListener("toggle", async ({ target }) => {
  if (!target.open) return;
  await unpack(target);
  drawWithin(target, ".chart");
}, true);
for (const heading of document.querySelectorAll("th:has(button)")) {
  heading.addEventListener("click", () => sortBy(heading));
}
// A second click on a link does not change the address.
document.addEventListener("click", ({ target }) => target.matches('a[href^="#"]') && showOnly(target.hash));
addEventListener("hashchange", () => showOnly(location.hash));
showOnly(location.hash);
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => {
  document.querySelectorAll(".js-plotly-plot").forEach(draw);
});
