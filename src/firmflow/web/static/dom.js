/** DOM helpers. Text is always inserted as text nodes, because it can contain file names or contents. */

export const getElement = (id) => document.getElementById(id);

export function createElement(tagName, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tagName), properties);
  element.append(...children.filter(Boolean));
  return element;
}

/** Skips an identical assignment, which would make a screen reader repeat a live region. */
export function setText(id, text) {
  const element = getElement(id);
  if (element.textContent !== text) element.textContent = text;
}

/** Skips an identical assignment, which would move the caret of a text field. */
export function setValue(element, value) {
  if (element.value !== String(value)) element.value = value;
}

const renderedSources = new WeakMap();

/** Rebuilds the children of `id` only if `source` has changed, so that they keep the focus. */
export function renderChildren(id, source, buildChildren) {
  const element = getElement(id);
  if (renderedSources.get(element) === source) return;
  renderedSources.set(element, source);
  element.replaceChildren(...buildChildren());
}

/** Makes `buttonId` open the file input `inputId`, which is reset so that the same file can be chosen again. */
export function connectFileButton(buttonId, inputId, onFile) {
  const input = getElement(inputId);
  getElement(buttonId).onclick = () => input.click();
  input.onchange = () => {
    const [file] = input.files;
    input.value = "";
    if (file) onFile(file);
  };
}
