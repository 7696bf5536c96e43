const form = document.getElementById("filter");
form.onsubmit = () => false;
form.oninput = () => {
  const words = form.words.value.toLowerCase(), kind = form.kind.value;
  const items = [...document.querySelectorAll("article")];
  for (const item of items) {
    item.hidden = !item.textContent.toLowerCase().includes(words) || (kind !== "" && item.className !== kind);
  }
  form.querySelector("output").value = `${items.filter((item) => !item.hidden).length} shown`;
};
