// The capture's connections and their rows.
// Whatever came from the capture enters the page through textContent alone.

const SEVERITIES = ["error", "warning", "note"];
const OUTCOMES = ["command", "failed", "unanswered"];

const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const connections = new Map(
  data.connections.sort((a, b) => a.id - b.id).map((each) => [each.id, { ...each, rows: [], omitted: 0 }]),
);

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

function isArrow(row) {
  return !isFinding(row) && !isCommand(row) && row.kind !== "omitted";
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
    connection.rows.push({ connection, number: number - 1, kind: "omitted", title: "...", text, stags: [] });
    connection.omitted += omitted;
  }
}

function loadRows() {
  for (const [id, number, packet, last, time, outward, kind, title, text, group, stags] of data.rows) {
    const connection = connections.get(id);
    if (!connection) continue;
    markOmitted(connection, number);
    connection.rows.push({ connection, number, packet, last, time, outward, kind, title, text, group, stags });
  }
  for (const connection of connections.values()) markOmitted(connection, connection.total + 1);
}
