// Building the page. Text goes in as text, never as markup.

export const $ = (selector, root = document) => root.querySelector(selector);

export const clone = (template) => $(template).content.firstElementChild.cloneNode(true);

export const element = (tag, properties) => Object.assign(document.createElement(tag), properties);

export const signed = (number) => (number > 0 ? `+${number}` : `${number}`);

export const rounded = (number) => Number(number.toPrecision(3));
