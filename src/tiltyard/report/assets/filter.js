// Filters the page's items by their text and by their outcome, as the reader types.
const form = document.getElementById("filter");
const items = [...document.querySelectorAll("article")];
// Only what was asked and answered is searched: every item has the labels "king" and "challenger".
const texts = items.map((item) => [...item.querySelectorAll("h3, pre, b")].map((part) => part.textContent).join("\n").toLowerCase());
form.onsubmit = () => false;
form.oninput = () => {
  const words = form.words.value.toLowerCase();
  const kind = form.kind.value;
  items.forEach((item, index) => {
    item.hidden = !texts[index].includes(words) || (kind !== "" && item.className !== kind);
  });
  form.querySelector("output").value = `${items.filter((item) => !item.hidden).length} shown`;
};
