// The ladder diagram. Only the rows that are in view have elements.

const ROW_HEIGHT = 28;
const SPARE_ROWS = 10;

let shown = [];
let chosen = null;
const drawn = new Map(); // elements by their index in `shown`

function showRows(rows) {
  shown = rows;
  drawn.clear();
  byId("rungs").replaceChildren();
  byId("rungs").style.height = `${shown.length * ROW_HEIGHT}px`;
  scrollLadder(0);
}

function scrollLadder(top) {
  byId("ladder").scrollTop = top;
  draw();
}

function centre(row) {
  scrollLadder((shown.indexOf(row) + 0.5) * ROW_HEIGHT - byId("ladder").clientHeight / 2);
}

function choose(row) {
  chosen = row;
  tell(row ? `${row.title}: ${row.text}` : "Choose a row, by a click or the arrow keys, to see all of it.");
  draw();
}

function tell(text) {
  byId("detail").textContent = text;
}

// An element that stays in view is left alone, so that text which is selected in it stays so.
function draw() {
  const { scrollTop, clientHeight } = byId("ladder");
  const first = Math.max(0, Math.floor(scrollTop / ROW_HEIGHT) - SPARE_ROWS);
  const stop = Math.min(shown.length, Math.ceil((scrollTop + clientHeight) / ROW_HEIGHT) + SPARE_ROWS);
  for (const [index, line] of drawn) {
    if (index < first || index >= stop) {
      line.remove();
      drawn.delete(index);
    }
  }
  byId("ladder").removeAttribute("aria-activedescendant");
  for (let index = stop - 1; index >= first; index--) {
    if (!drawn.has(index)) {
      drawn.set(index, byId("rungs").insertBefore(rung(shown[index], index), drawn.get(index + 1) ?? null));
    }
    const line = drawn.get(index);
    const isChosen = shown[index] === chosen;
    line.classList.toggle("chosen", isChosen);
    line.setAttribute("aria-selected", isChosen);
    if (isChosen) byId("ladder").setAttribute("aria-activedescendant", line.id);
  }
}

function rung(row, index) {
  const direction = isArrow(row) ? (row.outward ? "out" : "in") : "";
  const line = Object.assign(element("div", "", "row"), { id: `row-${index}`, role: "option" });
  line.classList.toggle("head", isCommand(row));
  line.classList.toggle("apart", Boolean(isArrow(row) && !row.group && shown[index - 1]?.group));
  line.style.top = `${index * ROW_HEIGHT}px`;
  line.append(
    element("span", row.packet ?? ""),
    element("span", row.packet ? (row.time - row.connection.origin).toFixed(6) : ""),
    element("span", row.title, `rung ${row.kind} ${direction}`),
    element("span", row.text, isArrow(row) ? "" : row.kind),
  );
  line.onclick = () => choose(row);
  return line;
}

function onLadderKey(event) {
  const { scrollTop, clientHeight } = byId("ladder");
  const page = Math.max(1, Math.floor(clientHeight / ROW_HEIGHT) - 1);
  const steps = { ArrowUp: -1, ArrowDown: 1, PageUp: -page, PageDown: page, Home: -Infinity, End: Infinity };
  const step = steps[event.key];
  if (!step || !shown.length) return;
  event.preventDefault();
  const at = shown.indexOf(chosen);
  const wanted = at < 0 && Math.abs(step) === 1 ? Math.ceil(scrollTop / ROW_HEIGHT) : at + step;
  const index = Math.max(0, Math.min(shown.length - 1, wanted));
  choose(shown[index]);
  scrollLadder(Math.min(index * ROW_HEIGHT, Math.max(scrollTop, (index + 1) * ROW_HEIGHT - clientHeight)));
}
