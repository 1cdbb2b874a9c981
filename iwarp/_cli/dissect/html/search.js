// Finding rows: by the words of the filter, and by packet.

// As --stag reads it: decimal, unless it begins with 0 or has a letter.
function stagOf(word) {
  if (/^[1-9]\d*$/.test(word)) return Number(word);
  return /^(0x)?[\da-f]+$/.test(word) ? parseInt(word, 16) : NaN;
}

// Returns a test of whether a row has each word: in its text, as its operation, or as an STag.
function matcher(text) {
  const words = text.toLowerCase().split(/\s+/).filter(Boolean);
  const terms = words.map((word) => ({ word, op: word.replaceAll("-", "_"), stag: stagOf(word) }));
  return (row) => {
    if (row.kind === "omitted") return false;
    row.words ??= `${row.title} ${row.text}`.toLowerCase();
    row.op ??= row.title.toLowerCase().replaceAll(" ", "_");
    return terms.every(
      ({ word, op, stag }) => row.words.includes(word) || op === row.kind || op === row.op || row.stags.includes(stag),
    );
  };
}

// A command that matches brings its messages with it, if they are grouped.
function rowsOf(connection, matches, byCommand) {
  const isGrouped = byCommand && connection.commands;
  const rows = isGrouped ? (connection.grouped ??= grouped(connection.rows)) : connection.rows;
  if (!matches) return rows;
  const wanted = new Set(isGrouped ? rows.filter(isCommand).filter(matches).map((row) => row.group) : []);
  return rows.filter((row) => wanted.has(row.group) || matches(row));
}

// Returns the row of a packet, if there is one, and what else to say. A row knows only its first
// and last packets, and those between them may be another connection's.
function findPacket(packet, preferred) {
  const all = [preferred, ...[...connections.values()].filter((each) => each !== preferred)];
  const around = all.flatMap(({ rows }) => rows.filter((row) => row.packet <= packet && packet <= row.last));
  const exact = around.filter((row) => row.packet === packet || row.last === packet);
  if (exact.length) return [exact.find(isArrow) ?? exact[0], ""];
  if (!around.length) {
    const cut = data.unlisted || all.some((each) => each.omitted) ? ", or among the rows left out" : "";
    return [null, `No row has packet ${packet}. It may be a bare ACK, a retransmission or other traffic${cut}.`];
  }
  const [row] = around;
  const others = around.length > 1 ? `, and within ${count(around.length - 1, "other")}` : "";
  return [row, `Packet ${packet} lies within this message (packets ${row.packet} to ${row.last})${others}. `];
}
