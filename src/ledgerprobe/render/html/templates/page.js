"use strict";
const root = document.documentElement;
const all = (selector, within = document) => [...within.querySelectorAll(selector)];
const whenLoaded = (action) => document.addEventListener("DOMContentLoaded", action);
// This runs before the body is read, so the views that are not shown are never laid out.
root.classList.add("scripted");

function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function switchTheme() {
  const current = root.dataset.theme || (matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light");
  root.dataset.theme = current === "dark" ? "light" : "dark";
}

function choosesAmong(control, panels) {
  const show = (chosen) => panels.forEach((panel, index) => panel.classList.toggle("shown", index === chosen));
  const buttons = all("button", control);
  control.addEventListener("change", () => show(control.selectedIndex));
  buttons.forEach((button, index) => button.addEventListener("click", () => {
    buttons.forEach((other) => other.setAttribute("aria-pressed", other === button));
    show(index);
  }));
}

whenLoaded(() => {
  document.getElementById("theme").addEventListener("click", switchTheme);
  all("#views").forEach((control) => choosesAmong(control, all(".view")));
  all(".heat .switch").forEach((control) => choosesAmong(control, all(".map", control.closest(".heat"))));
});
