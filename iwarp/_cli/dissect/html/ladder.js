// Whatever came from the capture enters the page through textContent alone.

const ROW_HEIGHT = 28;
const SPARE_ROWS = 10;
const LISTED_FINDINGS = 200;
const SEVERITIES = ["error", "warning", "note"];
const OUTCOMES = ["command", "failed", "unanswered"];

const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const connections = new Map(
  data.connections.sort((a, b) => a.id - b.id).map((each) => [each.id, { ...each, rows: [] }]),
);
let current, shown, chosen;

function element(tag, text = "", className = "") {
  return Object.assign(document.createElement(tag), { textContent: text, className });
}

function count(number, noun) {
  return `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;
}

function isFinding(row) {
  return SEVERITIES.includes(row.kind);
}

function isCommand(row) {
  return OUTCOMES.includes(row.kind);
}

// Each command, where its request is, with its messages and their findings below it.
function grouped(rows) {
  const groups = new Map(rows.filter(isCommand).map((row) => [row.group, [row]]));
  const places = [];
  let last;
  for (const row of rows) {
    const follows = isFinding(row) && row.packet === last?.packet;
    const group = groups.get(follows ? last.group : row.group);
    if (group && !group.placed) places.push(Object.assign(group, { placed: true }));
    if (isCommand(row)) continue;
    if (group) group.push(row);
    else places.push([row]);
    if (!isFinding(row)) last = row;
  }
  return places.flat();
}

// Marks the rows that a long capture's page leaves out before the one with this number.
function markOmitted(connection, number) {
  const omitted = number - 1 - (connection.rows.at(-1)?.number ?? 0);
  if (omitted > 0) {
    const text = `${count(omitted, "row")} left out; --connection or --timeline shows more`;
    connection.rows.push({ number: number - 1, kind: "omitted", title: "...", text });
  }
}

function load() {
  for (const [id, number, packet, time, outward, kind, title, text, group] of data.rows) {
    const connection = connections.get(id);
    if (connection) {
      markOmitted(connection, number);
      connection.rows.push({ number, packet, time, outward, kind, title, text, group });
    } else if (id === null) {
      byId("about").append(element("p", `${title}: ${text}`, kind));
    }
  }
  if (data.unlisted) {
    byId("about").append(element("p", `${count(data.unlisted, "connection")} left out`, "warning"));
  }
  for (const connection of connections.values()) {
    markOmitted(connection, connection.total + 1);
    connection.findings = connection.rows.filter(isFinding);
    byId("connections").append((connection.button = connectionButton(connection)));
  }
  byId("files").textContent = data.files.join(", ");
  document.title = `${data.files.join(", ")}: iwarp dissect`;
}

function connectionButton(connection) {
  const button = element("button", `Connection ${connection.id}`);
  for (const severity of ["error", "warning"]) {
    const number = connection.severities[severity];
    if (number) {
      button.append(element("span", count(number, severity), severity));
      connection.worst = severity;
      break;
    }
  }
  button.append(element("small", `${connection.initiator} \u2192 ${connection.responder}`));
  button.onclick = () => select((location.hash = `#${connection.id}`));
  return button;
}

// With no connection named, the first that has an error is the one to see.
function select(hash) {
  const all = [...connections.values()];
  const named = connections.get(Number(hash.slice(1)));
  const connection = named ?? all.find((each) => each.worst === "error") ?? all[0];
  if (connection === current) return;
  current?.button.removeAttribute("aria-current");
  current = connection;
  current.button.setAttribute("aria-current", "true");
  byId("heading").textContent = `Connection ${current.id}`;
  for (const end of ["initiator", "responder"]) {
    Object.assign(byId(end), { textContent: current[end], title: `the ${end}` });
  }
  byId("story").replaceChildren(
    ...current.story.flatMap(([label, line]) => [element("dt", label), element("dd", line)]),
  );
  byId("findings").replaceChildren(...current.findings.slice(0, LISTED_FINDINGS).map(findingButton));
  showCommands(current.commands);
  filter();
  choose(null);
}

function showCommands(commands) {
  byId("commands").hidden = byId("grouping").hidden = !commands;
  byId("about-connection").open = !commands; // there is room for only one of the two
  if (!commands) return;
  const lines = commands.table.map((cells, index) => {
    const line = element("tr");
    line.append(...cells.map((cell) => element(index ? "td" : "th", cell)));
    return line;
  });
  byId("table").replaceChildren(...lines);
  byId("notable").replaceChildren(...commands.notable.flatMap(notableLine));
  for (const svg of document.querySelectorAll("#plots svg")) svg.remove();
  byId("plots").hidden = !commands.series.bins.length;
  if (commands.series.bins.length) {
    const [latency, throughput] = plots(commands.series, current.time, goToCommand);
    byId("latency").append(latency);
    byId("throughput").append(throughput);
  }
}

function notableLine([label, text, group]) {
  const row = current.rows.find((each) => isCommand(each) && each.group === group);
  const line = element("dd", row ? "" : text);
  if (row) line.append(Object.assign(element("button", text), { onclick: () => reveal(row) }));
  return [element("dt", label), line];
}

function goToCommand(packet) {
  const row = current.rows.find((each) => isCommand(each) && each.packet === packet);
  if (row) reveal(row);
  else byId("detail").textContent = `The command of packet ${packet} is among the rows left out.`;
}

function findingButton(row) {
  const button = element("button", `${row.title}, packet ${row.packet}: ${row.text}`, row.kind);
  button.onclick = () => reveal(row);
  return button;
}

function filter() {
  const words = byId("filter").value.toLowerCase().split(/\s+/).filter(Boolean);
  const matches = (row) => {
    row.words ??= `${row.title} ${row.text}`.toLowerCase();
    return words.every((word) => row.words.includes(word));
  };
  const byCommand = current.commands && byId("group").checked;
  const rows = byCommand ? (current.grouped ??= grouped(current.rows)) : current.rows;
  // A command that matches brings its messages with it.
  const wanted = new Set(
    byCommand && words.length ? rows.filter(isCommand).filter(matches).map((row) => row.group) : [],
  );
  shown = words.length ? rows.filter((row) => wanted.has(row.group) || matches(row)) : rows;
  const total = count(current.rows.length, "row");
  byId("count").textContent = words.length ? `${shown.length.toLocaleString("en")} of ${total}` : total;
  byId("rungs").style.height = `${shown.length * ROW_HEIGHT}px`;
  byId("ladder").scrollTop = 0;
  draw();
}

function reveal(row) {
  if (!shown.includes(row)) {
    byId("filter").value = "";
    filter();
  }
  byId("ladder").scrollTop = shown.indexOf(row) * ROW_HEIGHT - byId("ladder").clientHeight / 2;
  choose(row);
}

function choose(row) {
  chosen = row;
  byId("detail").textContent = row ? `${row.title}: ${row.text}` : "Click a row to see all of it.";
  draw();
}

function goToPacket() {
  const packet = Number(byId("packet").value);
  const row = current.rows.find((each) => each.packet >= packet) ?? current.rows.at(-1);
  if (packet && row) reveal(row);
}

function draw() {
  const { scrollTop, clientHeight } = byId("ladder");
  const first = Math.max(0, Math.floor(scrollTop / ROW_HEIGHT) - SPARE_ROWS);
  const last = Math.ceil((scrollTop + clientHeight) / ROW_HEIGHT) + SPARE_ROWS;
  byId("rungs").replaceChildren(...shown.slice(first, last).map((row, at) => rung(row, first + at)));
}

function rung(row, index) {
  const isArrow = !isFinding(row) && !isCommand(row) && row.kind !== "omitted";
  const direction = isArrow ? (row.outward ? "out" : "in") : "";
  const line = element("div", "", row === chosen ? "row chosen" : "row");
  line.classList.toggle("head", isCommand(row));
  line.classList.toggle("apart", Boolean(isArrow && !row.group && shown[index - 1]?.group));
  line.style.top = `${index * ROW_HEIGHT}px`;
  line.append(
    element("span", row.packet ?? ""),
    element("span", row.packet ? (row.time - current.origin).toFixed(6) : ""),
    element("span", row.title, `rung ${row.kind} ${direction}`),
    element("span", row.text, isArrow ? "" : row.kind),
  );
  line.onclick = () => choose(row);
  return line;
}

load();
select(location.hash);
byId("filter").oninput = byId("group").onchange = filter;
byId("packet").onchange = goToPacket;
byId("ladder").onscroll = draw;
new ResizeObserver(draw).observe(byId("ladder"));
window.onhashchange = () => select(location.hash);
