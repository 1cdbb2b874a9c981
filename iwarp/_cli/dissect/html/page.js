// The answer for the whole capture, the list of connections, and the one that is open.
// An address ends in #3 for a connection, #3.57 for one of its rows, and nothing for the answer.

const LISTED_FINDINGS = 200;

let current;
let address; // the last that was visited
let place = null; // where the reader was before filtering

function load() {
  loadRows();
  if (data.unlisted) {
    byId("about").append(element("p", `${count(data.unlisted, "connection")} left out`, "warning"));
  }
  for (const connection of connections.values()) {
    byId("connections").append((connection.button = connectionButton(connection)));
  }
  byId("files").textContent = data.files.join(", ");
  document.title = `${data.files.join(", ")}: iwarp dissect`;
  const { verdict, lines, groups, commands } = data.answer;
  byId("verdict").textContent = verdict;
  showLines("causes", lines);
  showLines("groups", groups);
  showLines("all-notable", commands.notable);
  if (commands.table.length > 1) showTable("all-table", commands.table);
  byId("overview").hidden = connections.size === 1; // its own panels say the same
}

function connectionButton(connection) {
  const button = element("button", `Connection ${connection.id}`);
  const worst = ["error", "warning"].find((severity) => connection.severities[severity]);
  if (worst) button.append(element("span", count(connection.severities[worst], worst), worst));
  button.append(element("small", `${connection.initiator} \u2192 ${connection.responder}`));
  button.append(element("span", "", "matches"));
  button.onclick = () => go(`#${connection.id}`);
  return button;
}

function showLines(id, lines) {
  byId(id).replaceChildren(
    ...lines.flatMap(({ label, text, more, link }) => {
      const line = element("dd", link ? "" : text);
      if (link) line.append(Object.assign(element("button", text), { onclick: () => follow(link) }));
      if (more) line.append(element("small", more));
      return [element("dt", label, SEVERITIES.includes(label) ? label : ""), line];
    }),
  );
}

function showTable(id, table) {
  const lines = table.map((cells, index) => {
    const line = element("tr");
    line.append(...cells.map((cell) => element(index ? "td" : "th", cell)));
    return line;
  });
  byId(id).replaceChildren(...lines);
}

// Going somewhere

function linkedRow({ id, group, packet, text }) {
  const isIt = (row) => (group ? isCommand(row) && row.group === group : row.packet === packet && row.text === text);
  return group || text ? connections.get(id)?.rows.find(isIt) : undefined;
}

function follow(link) {
  if (!connections.has(link.id)) return tell(`Connection ${link.id} is left out; --connection shows it.`);
  const row = linkedRow(link);
  go(row ? `#${link.id}.${row.number}` : `#${link.id}`);
  if (!row && (link.group || link.text)) tell("That row is among those left out; --since and --until show it.");
}

function go(hash) {
  visit(hash);
  location.hash = hash;
}

function visit(hash) {
  address = hash;
  const [id, number] = hash.slice(1).split(".").map(Number);
  const named = connections.get(id);
  if (!named) return showAnswer();
  openConnection(named);
  const row = named.rows.find((each) => each.number === number);
  if (row) reveal(row);
}

// Beneath the answer is the ladder of the first thing that it names.
function showAnswer() {
  const { lines, commands } = data.answer;
  const first = [...lines.filter((line) => SEVERITIES.includes(line.label)), ...commands.notable]
    .map((line) => connections.get(line.link?.id))
    .find(Boolean);
  select(current ?? first ?? connections.values().next().value);
  filter();
  arrange(true);
}

function openConnection(connection) {
  if (connection === current && !byId("answer").open) return;
  select(connection);
  connection.button.scrollIntoView({ block: "nearest" });
  arrange(false);
  filter();
}

// There is no room for all of the panels at once.
function arrange(answerIsOpen) {
  const roomy = !answerIsOpen || connections.size === 1;
  byId("answer").open = answerIsOpen;
  byId("about-connection").open = roomy && !current.commands && !(answerIsOpen && current.rows.some(isFinding));
  byId("commands").open = roomy;
  byId("findings").hidden = !roomy;
  byId("whole").setAttribute("aria-current", answerIsOpen);
}

function select(connection) {
  if (connection === current) return;
  current?.button.removeAttribute("aria-current");
  current = connection;
  current.button.setAttribute("aria-current", "true");
  byId("heading").textContent = `Connection ${current.id}`;
  for (const end of ["initiator", "responder"]) byId(end).textContent = current[end];
  showLines("story", current.story.map(([label, text]) => ({ label, text })));
  const findings = SEVERITIES.flatMap((severity) => current.rows.filter((row) => row.kind === severity));
  byId("findings").replaceChildren(...findings.slice(0, LISTED_FINDINGS).map(findingButton));
  showCommands(current.commands);
  choose(null);
}

function showCommands(commands) {
  byId("commands").hidden = byId("grouping").hidden = !commands;
  if (!commands) return;
  showTable("table", commands.table);
  showLines("notable", commands.notable);
  for (const svg of document.querySelectorAll("#plots svg")) svg.remove();
  byId("plots").hidden = !commands.series.bins.length;
  if (commands.series.bins.length) {
    const [latency, throughput] = plots(commands.series, current.time, goToCommand);
    byId("latency").append(latency);
    byId("throughput").append(throughput);
  }
}

function goToCommand({ key, name }) {
  const row = linkedRow({ id: current.id, group: key });
  if (row) return reveal(row);
  choose(null);
  tell(`${name} of packet ${parseInt(key)} is among the rows left out.`);
}

function findingButton(row) {
  const button = element("button", `${row.title}, packet ${row.packet}: ${row.text}`, row.kind);
  button.onclick = () => reveal(row);
  return button;
}

function reveal(row) {
  if (!shown.includes(row)) {
    byId("filter").value = "";
    place = null;
    filter();
  }
  choose(row);
  centre(row);
}

function goToPacket() {
  const packet = Number(byId("packet").value);
  if (!packet) return;
  const [row, words] = findPacket(packet, current);
  if (row) go(`#${row.connection.id}.${row.number}`);
  else choose(null);
  tell(row ? `${words}${row.title}: ${row.text}` : words);
}

// Filtering

function wantedRows() {
  const text = byId("filter").value.trim();
  return text ? matcher(text) : null;
}

function filter() {
  const matches = wantedRows();
  let elsewhere = 0;
  for (const connection of connections.values()) {
    const found = matches ? connection.rows.filter(matches).length : 0;
    connection.button.lastChild.textContent = found ? `${count(found, "row")} found` : "";
    if (found && connection !== current) elsewhere++;
  }
  showRows(rowsOf(current, matches, byId("group").checked));
  const total = count(current.total - current.omitted, "row");
  const parts = [matches ? `${shown.length.toLocaleString("en")} of ${total}` : total];
  if (current.omitted) parts.push(`${current.omitted.toLocaleString("en")} more are left out of this page`);
  if (elsewhere) parts.push(`also found in ${count(elsewhere, "other connection")}`);
  byId("count").textContent = parts.join("; ");
  if (shown.includes(chosen)) centre(chosen);
}

// The filter searches every connection. Clearing it keeps the row that was chosen meanwhile, or
// else goes back to where the reader was.
function onFilter() {
  const matches = wantedRows();
  if (matches) {
    place ??= { connection: current, chosen, top: byId("ladder").scrollTop };
    const found = [current, ...connections.values()].find((each) => each.rows.some(matches));
    if (found) select(found);
    return filter();
  }
  const back = place && (!chosen || chosen === place.chosen) ? place : null;
  place = null;
  if (back) select(back.connection);
  filter();
  if (back) {
    choose(back.chosen);
    scrollLadder(back.top);
  }
}

load();
visit(location.hash);
byId("whole").onclick = () => go("#answer");
byId("filter").oninput = onFilter;
byId("group").onchange = filter;
byId("packet").onchange = goToPacket;
byId("ladder").onscroll = draw;
byId("ladder").onkeydown = onLadderKey;
new ResizeObserver(draw).observe(byId("ladder"));
window.onhashchange = () => {
  if (location.hash !== address) visit(location.hash);
};
