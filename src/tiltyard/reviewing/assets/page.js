// The review's page. It draws the state that the server sends, and every text goes in as text.
const element = (id) => document.getElementById(id);
const form = element("typed");
let state = null;
let waiting = false;
let closingTimer = null;

async function request(path, body) {
  if (waiting) return; // A choice is only ever about the item that is on the screen.
  waiting = true;
  try {
    const response = await fetch(path, body && { method: "POST", body: JSON.stringify(body) });
    if (!response.ok) throw new Error(await response.text());
    state = await response.json();
    element("error").hidden = true;
    draw();
  } catch (error) {
    const isGone = error instanceof TypeError;
    element("error").textContent = isGone
      ? "The review is not running, so that was not saved. Repeat its command to go on."
      : error.message;
    element("error").hidden = false;
  } finally {
    waiting = false;
  }
}

function draw() {
  element("count").textContent = `${state.judged} of ${state.disagreements} disagreements judged`;
  element("progress").value = state.progress;
  element("towards").hidden = Boolean(state.status);
  element("checking").hidden = !state.status;
  element("checking").textContent = state.status;
  element("question").hidden = !state.question;
  element("result").hidden = Boolean(state.question);
  element("undo").disabled = !state.judged;
  form.hidden = true;
  form.reset();
  document.activeElement.blur();
  clearTimeout(closingTimer);
  if (state.question) drawQuestion(state.question);
  else drawResult();
  scrollTo(0, 0);
}

function drawQuestion(question) {
  element("images").replaceChildren(...question.images.map((src) => Object.assign(new Image(), { src, alt: "An image of the prompt" })));
  const prompt = element("prompt");
  prompt.textContent = question.prompt;
  // A conversation's last turn is the one that was answered.
  prompt.scrollTop = /^\[(system|user)\] /.test(question.prompt) ? prompt.scrollHeight : 0;
  document.querySelectorAll(".answer").forEach((answer, index) => {
    answer.replaceChildren(...question.answers[index].filter((piece) => piece.text).map(drawPiece));
  });
  element("labels").replaceChildren(...state.labels.map((label) => new Option(label)));
}

function drawPiece(piece) {
  const span = document.createElement("span");
  span.textContent = piece.text;
  span.classList.toggle("differs", piece.differs);
  if (piece.label) span.dataset.label = piece.label;
  return span;
}

function drawResult() {
  element("result").className = state.verdict;
  element("verdict").textContent = state.heading;
  element("summary").textContent = state.summary[0].toUpperCase() + state.summary.slice(1);
  element("closing").textContent = `You can undo your last choice for ${Math.round(state.seconds_left)} seconds.`;
  closingTimer = setTimeout(() => {
    element("closing").textContent = "Your choices are saved, and you can close this page.";
    document.querySelector("footer").hidden = true;
  }, 1000 * state.seconds_left);
}

function typedField() {
  return form.querySelector(state.labels.length ? "input" : "textarea");
}

for (const button of document.querySelectorAll("[data-option]")) {
  button.onclick = () => {
    const isSelecting = !getSelection().isCollapsed && button.contains(getSelection().anchorNode);
    if (!isSelecting) request("choose", { key: state.question.key, option: button.dataset.option });
    getSelection().removeAllRanges();
  };
}
element("undo").onclick = () => request("undo", {});
element("stop").onclick = () => request("stop", {});
element("type").onclick = () => {
  for (const field of form.querySelectorAll("input, textarea")) field.hidden = field !== typedField();
  element("new-line").hidden = state.labels.length > 0;
  form.hidden = false;
  typedField().focus();
};
form.onsubmit = (event) => {
  event.preventDefault();
  const answer = typedField().value;
  if (answer.trim()) request("choose", { key: state.question.key, answer });
};

document.onkeydown = (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey || event.isComposing || !event.key) return;
  if (form.contains(event.target)) {
    if (event.key === "Escape") {
      event.target.blur();
      form.hidden = true;
    } else if (event.key === "Enter" && !event.shiftKey && event.target.matches("textarea")) {
      event.preventDefault();
      form.requestSubmit();
    }
    return;
  }
  const key = event.key.toLowerCase();
  const button = [...document.querySelectorAll("[data-keys]")].find((one) => one.dataset.keys.split(" ").includes(key));
  if (button && !button.closest("[hidden]")) {
    event.preventDefault();
    getSelection().removeAllRanges();
    if (!event.repeat) button.click(); // A key that is held down judges one item.
  }
};

request("state");
