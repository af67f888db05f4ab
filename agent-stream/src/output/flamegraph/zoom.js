"use strict";
// Positions are percentages of the whole, rounded when they were written.
const ROUNDING = 1e-5;

function covers(outer, inner) {
  return inner.x >= outer.x - ROUNDING && inner.x + inner.width <= outer.x + outer.width + ROUNDING;
}

function zoom(frames, target) {
  for (const frame of frames) {
    const isAncestor = frame.y > target.y && covers(frame, target);
    const isInside = frame.y <= target.y && covers(target, frame);
    const percent = (part) => `${(100 * part) / target.width}%`;
    frame.element.style.display = isAncestor || isInside ? "" : "none";
    frame.element.classList.toggle("ancestor", isAncestor);
    frame.element.setAttribute("x", isInside ? percent(frame.x - target.x) : "0");
    frame.element.setAttribute("width", isInside ? percent(frame.width) : "100%");
  }
}

function highlight(frames, search, text) {
  let matched = 0;
  let counted = null;
  for (const frame of frames) {
    const matches = text !== "" && frame.name.toLowerCase().includes(text.toLowerCase());
    frame.element.classList.toggle("match", matches);
    // Parents come first, so a match inside the one last counted is part of it.
    if (matches && !(counted && covers(counted, frame))) {
      matched += frame.width;
      counted = frame;
    }
  }
  search.textContent = text === "" ? "Search" : `Search: "${text}" is in ${matched.toFixed(2)}%`;
}

for (const graph of document.querySelectorAll(".graph")) {
  const details = graph.querySelector(".details");
  const search = graph.querySelector(".search");
  const frames = [...graph.querySelector(".frames").children].map((element) => {
    const number = (name) => parseFloat(element.getAttribute(name));
    const name = element.querySelector("text").textContent;
    return { element, name, x: number("x"), y: number("y"), width: number("width") };
  });
  for (const frame of frames) {
    frame.element.addEventListener("click", () => zoom(frames, frame));
    frame.element.addEventListener("mouseenter", () => {
      details.textContent = frame.element.querySelector("title").textContent;
    });
  }
  search.addEventListener("click", () => {
    highlight(frames, search, prompt("Highlight frames that contain:") ?? "");
  });
}
