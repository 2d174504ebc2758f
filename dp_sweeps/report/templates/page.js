"use strict";

const element = (id) => document.getElementById(id);

// A sandboxed frame, such as MLflow's preview, has no origin and ignores download links.
if (top !== self && origin === "null") {
  for (const link of document.querySelectorAll("a[download]")) link.hidden = true;
  element("framed").hidden = false;
}

// MLflow's preview is a frame whose address ignores fragments, so the contents scroll by script.
for (const link of top === self ? [] : document.querySelectorAll("nav a")) {
  link.addEventListener("click", (event) => {
    event.preventDefault();
    element(link.getAttribute("href").slice(1)).scrollIntoView();
  });
}

function showWarnings(warnings) {
  const paragraph = (text) => Object.assign(document.createElement("p"), { className: "warning", textContent: text });
  const fold = element("warnings").querySelector("details");
  const summary = fold.querySelector("summary");
  summary.textContent = `${warnings.length - 1} more warning${warnings.length > 2 ? "s" : ""}`;
  fold.hidden = warnings.length < 2;
  fold.replaceChildren(summary, ...warnings.slice(1).map(paragraph));
  element("warnings").replaceChildren(...warnings.slice(0, 1).map(paragraph), fold);
}

function explore({ sliders, plans }) {
  const inputs = sliders.map((slider) => element(slider.name));
  const address = new URL(location);
  sliders.forEach((slider, place) => {
    const kept = slider.values.indexOf(address.searchParams.get(slider.name));
    if (kept >= 0) inputs[place].value = kept;
  });

  // The address holds the budget, so that a reload or a copied link shows the same plan.
  function keepInAddress() {
    const address = new URL(location);
    sliders.forEach((slider, place) => {
      const input = inputs[place];
      if (input.value === input.defaultValue) address.searchParams.delete(slider.name);
      else address.searchParams.set(slider.name, slider.values[input.value]);
    });
    if (top === self) history.replaceState(null, "", address);
  }

  function show() {
    sliders.forEach((slider, place) => {
      const value = slider.values[inputs[place].value];
      element(slider.name + "-value").textContent = value;
      inputs[place].setAttribute("aria-valuetext", value);
    });
    const plan = plans[inputs.map((input) => input.value).join(",")];
    for (const [name, [value, remark]] of Object.entries(plan.fields)) {
      element("plan-" + name).querySelector(".value").textContent = value;
      element("plan-" + name).querySelector(".quiet").textContent = remark;
    }
    element("status").textContent = plan.status;
    element("arguments").textContent = plan.arguments;
    showWarnings(plan.warnings);
    element("back").hidden = inputs.every((input) => input.value === input.defaultValue);
    keepInAddress();
  }

  element("budget").addEventListener("input", show);
  element("back").addEventListener("click", () => {
    for (const input of inputs) input.value = input.defaultValue;
    show();
  });
  show();
}

if (element("plans")) explore(JSON.parse(element("plans").textContent));
