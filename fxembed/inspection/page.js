"use strict";

// A button with data-choose="x" shows the elements whose data-x is its value, and hides their fellows.
function choose(button) {
  const what = button.dataset.choose;
  const scope = button.closest(".passes") ?? document;
  for (const other of scope.querySelectorAll(`[data-choose="${what}"]`)) {
    other.setAttribute("aria-pressed", other === button);
  }
  for (const panel of scope.querySelectorAll(`[data-${what}]`)) {
    panel.hidden = panel.dataset[what] !== button.value;
  }
}

function move(passes, step) {
  const buttons = [...passes.querySelectorAll("[data-choose]")];
  const next = buttons[buttons.findIndex((button) => button.getAttribute("aria-pressed") === "true") + step];
  if (next) choose(next);
}

document.addEventListener("click", (event) => {
  const button = event.target.closest("button");
  if (button?.dataset.choose) choose(button);
  if (button?.dataset.move) move(button.closest(".passes"), Number(button.dataset.move));
});

document.addEventListener("keydown", (event) => {
  const step = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
  const passes = document.querySelector(".passes:not([hidden])");
  if (step && passes && !event.altKey && !event.target.closest("input")) move(passes, step);
});

document.addEventListener("input", (event) => {
  const wanted = event.target.value.toLowerCase();
  for (const row of event.target.parentElement.querySelectorAll("tbody tr")) {
    row.hidden = !row.textContent.toLowerCase().includes(wanted);
  }
});
