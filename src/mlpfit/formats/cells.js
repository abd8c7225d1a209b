// A table's cells. They are read by the rules that mlpfit has in Python for a single row.

const whole = (pattern) => new RegExp(`^(?:${pattern})$`);
const NUMBERS = Object.entries(NET.syntax.numbers).map(([mark, pattern]) => [mark, whole(pattern)]);
const DURATIONS = NET.syntax.durations.map(whole);
const DATES = NET.syntax.dates.map(([form, orders]) => [new RegExp(`^${form}(?!\\d)`), orders]);
const CLOCK = whole(NET.syntax.clock);
const MONTHS = NET.syntax.months.map((names) => names.split(" "));
const DAY = 864e5;

// The row's cell in a column, or null if it is missing.
function cellOf(row, column) {
  const { name, missing = [] } = column;
  const fold = (key) => key.normalize("NFKC").toLowerCase().replace(/[\s_]/g, "");
  const keys = Object.hasOwn(row, name) ? [name] : Object.keys(row).filter((k) => fold(k) === fold(name));
  if (keys.length !== 1) throw new Error(`A row needs one ${JSON.stringify(name)}. For a gap, give null.`);
  const cell = typeof row[keys[0]] === "string" ? row[keys[0]].trim() : row[keys[0]];
  if (cell === null || cell === undefined || Number.isNaN(cell)) return null;
  const looksMissing = typeof cell === "string" && NET.syntax.gaps.includes(cell.toLowerCase());
  const isMissing = looksMissing && !(column.levels && placeIn(column, cell) >= 0);
  const value = (text) => numeralOf(text)?.value ?? NaN;
  const own = missing.length ? (numeralOf(cell, column.notation?.decimal)?.value ?? null) : null;
  const matches = (sentinel) => sentinel.toLowerCase() === String(cell).toLowerCase() || [value(sentinel), Math.fround(value(sentinel))].includes(own);
  return isMissing || missing.some((sentinel) => matches(sentinel.trim())) ? null : cell;
}

// The net's inputs for one cell.
function encode(column, cell) {
  const { name, kind = "number", fill, levels = [], statistics = [], periods = [] } = column;
  if (kind === "category") {
    const place = cell === null ? -1 : placeIn(column, cell);
    const flag = column.flag ? [cell === null] : [];
    return [...levels.map((_, i) => i === place), ...statistics.map((s) => s.at(place)), ...flag];
  }
  const refuse = (wanted) => {
    throw fault(JSON.stringify(name), cell, wanted);
  };
  let read = null;
  try {
    if (cell !== null) read = READERS[kind](cell, column, refuse);
  } catch (error) {
    // A column that was empty in training has no effect, and no known kind, so any cell will do.
    const wasEmpty = fill === 0 && !column.flag && column.range?.every((end) => end === 0);
    if (!wasEmpty) throw error;
  }
  const value = read ?? fill ?? refuse("a value, as this net has nothing to put in its place");
  const angles = periods.map((period) => (2 * Math.PI * (value % period)) / period);
  const waves = angles.flatMap((a) => (read === null ? [0, 0] : [Math.sin(a), Math.cos(a)]));
  return [value, ...waves, ...(column.flag ? [read === null] : [])];
}

const TRUTH = new Map(Object.entries({ true: 1, yes: 1, 1: 1, false: 0, no: 0, 0: 0 }));
const READERS = {
  number: asNumber,
  boolean: (cell, _, refuse) => TRUTH.get(String(cell).toLowerCase().replace(/^([01])[.,]0$/, "$1")) ?? refuse("true or false"),
  date: asDays,
};

// Numbers

function asNumber(cell, { notation = {}, range = [0, 0] }, refuse) {
  const { value, unit, isAmbiguous } = numeralOf(cell, notation.decimal) ?? refuse("a number");
  if (isAmbiguous && !notation.decimal && cell.includes(",")) refuse("written so that its decimal mark shows");
  const isCurrency = !/^(%|h:)/.test(unit);
  if (unit && (notation.unit ?? unit) !== unit && (notation.unit || !isCurrency)) {
    refuse(`written as in training, ${notation.unit ? `with ${notation.unit}` : "as a bare number"}`);
  }
  if (notation.unit === "%" && !unit && Math.abs(value) > Math.max(1, -range[0], range[1])) refuse("a percentage such as 40% or 0.4");
  return value;
}

// A cell as `{ value, unit }`, or undefined if it is no number.
// The `decimal` mark decides only where a point and a comma would each give a number.
function numeralOf(cell, decimal = ".") {
  if (typeof cell !== "string") return typeof cell === "object" ? undefined : { value: Number(cell), unit: "" };
  const text = cell.normalize("NFKC").replace("\u2212", "-");
  const readings = NUMBERS.flatMap(([mark, pattern]) => {
    const [found, outer, prefix, inner, digits, suffix, last] = pattern.exec(text) ?? [];
    const sign = NET.syntax.signs[outer + inner + last];
    if (!found || !sign || (prefix && suffix)) return [];
    const size = +digits.replace(new RegExp(`[^\\deE+\\-${mark}]`, "g"), "").replace(",", ".");
    return [{ mark, value: (sign * size) / (suffix === "%" ? 100 : 1), unit: prefix || suffix }];
  });
  const chosen = readings.find(({ mark }) => mark === decimal) ?? readings[0];
  return chosen ? { ...chosen, isAmbiguous: readings.some(({ value }) => value !== chosen.value) } : durationOf(text);
}

function durationOf(text) {
  const [found, days, minus, hours = 0, minutes = 0, seconds = 0] = DURATIONS.map((p) => p.exec(text)).find(Boolean) ?? [];
  const value = (minus ? -1 : 1) * (86400 * (days || 0) + 3600 * hours + 60 * minutes + +seconds);
  return found && { value, unit: text.split(":").length === 2 && !(days || seconds) ? "h:mm" : "h:mm:ss" };
}

// Dates

function asDays(cell, { notation = {}, missing = [] }, refuse) {
  const duration = notation.unit && durationOf(String(cell));
  if (duration && duration.unit === notation.unit) return duration.value / 86400;
  const { days, offset } = writtenDate(cell, notation, refuse) ?? refuse("a Date, or text such as 2024-12-31");
  if (missing.some((sentinel) => writtenDate(sentinel.trim(), notation, () => {})?.days === Math.floor(days))) return null;
  const { zone } = notation;
  if (zone === "" && offset) refuse("without a zone, as the times of training were");
  if (offset !== undefined || !zone) return days;
  if (zone === "several") refuse("in a zone such as +02:00, as the times of training were");
  // Where clocks change, the offset is the earlier one unless only the later one fits.
  const [before, after] = [-1, 1].map((shift) => offsetIn(zone, days + shift));
  const fits = (own) => offsetIn(zone, days - own) === own;
  return days - (fits(before) || !fits(after) ? before : after);
}

// A cell as `{ days, offset }`, or undefined if it is no date. With an offset, the days are in UTC.
function writtenDate(cell, { order, century = 1969 }, refuse) {
  if (cell instanceof Date) return Number.isNaN(+cell) ? undefined : { days: cell / DAY, offset: 0 };
  const text = String(cell).toLowerCase();
  if (CLOCK.test(text)) return atTime(0, text);
  const [pattern, orders] = DATES.find(([form]) => form.test(text)) ?? [];
  if (!pattern) return undefined;
  const [date, ...fields] = pattern.exec(text);
  const readings = new Map(orders.map((own) => [own, dayOf(fields, own, century)]).filter(([, day]) => !Number.isNaN(day)));
  if (readings.has("dmy") && order !== "mdy" && date.includes(".")) readings.delete("mdy");
  if (!readings.has(order) && new Set(readings.values()).size > 1) refuse("written as 2024-12-31, as its order does not show");
  const [days] = readings.has(order) ? [readings.get(order)] : readings.values();
  if (days === undefined) return undefined;
  return date === text ? { days } : atTime(days, /^(?:t|,? )(.*)/.exec(text.slice(date.length))?.[1]);
}

function dayOf(fields, order, century) {
  const { y, q, m = 3 * q - 2, w, d = 1 } = Object.fromEntries(fields.map((field, i) => [order[i], field]));
  const year = y.length === 2 ? century + ((((y - century) % 100) + 100) % 100) : y.length === 4 ? +y : NaN;
  const daysTo = (month, day) => new Date(0).setUTCFullYear(year, month - 1, day) / DAY;
  if (w) {
    const fourth = daysTo(1, 4); // The first week has 4 January, and a week is in the year of its Thursday.
    const monday = fourth - ((((fourth + 3) % 7) + 7) % 7) + 7 * (w - 1);
    return new Date((monday + 3) * DAY).getUTCFullYear() === year ? monday : NaN;
  }
  const month = +m || MONTHS.findIndex((names) => names.some((name) => name.startsWith(m))) + 1;
  const days = daysTo(month, d);
  // Date would take 30 February for 1 March.
  return new Date(days * DAY).getUTCMonth() + 1 === month ? days : NaN;
}

function atTime(day, text = "") {
  const [found, hours, minutes, seconds = 0, half, zone] = CLOCK.exec(text) ?? [];
  if (!found || hours > (half === "am" ? 12 : 23)) return undefined;
  const hour = half ? (hours % 12) + (half === "pm" ? 12 : 0) : +hours;
  const offset = zone && offsetOf(zone);
  return { days: day + (3600 * hour + 60 * minutes + +seconds) / 86400 - (offset ?? 0), offset };
}

// A time zone's offset in days, from text such as +02:00 or UTC.
function offsetOf(text) {
  const [, sign = "+", hours = 0, minutes = 0] = /([-+])(\d\d):?(\d\d)?/.exec(text) ?? [];
  return +`${sign}${60 * hours + +minutes}` / 1440;
}

function offsetIn(zone, days) {
  if (/^([-+]|UTC$)/.test(zone)) return offsetOf(zone);
  const clock = new Intl.DateTimeFormat("en", { timeZone: zone, timeZoneName: "longOffset" });
  return offsetOf(clock.format(Math.round(days * DAY)));
}

// Categories

// A cell's place among a column's levels and then its rare labels, or -1.
function placeIn(column, cell) {
  const { name, levels = [], rare = [], hashed, notation = {} } = column;
  if (Number.isInteger(cell) && !Number.isSafeInteger(cell)) throw fault(JSON.stringify(name), cell, "text or a BigInt, which keep all digits");
  const placesBy = (key) => new Map([...levels, ...rare].map((label, i) => [key(label), i]));
  column.byKey ??= placesBy(hashed ? String : labelKey);
  column.byNumber ??= hashed ? column.byKey : placesBy((label) => numberKey(label, notation.decimal));
  const find = (places, key) => (key === undefined ? undefined : places.get(hashed ? hashOf(key) : key));
  return find(column.byKey, labelKey(cell)) ?? find(column.byNumber, numberKey(cell, notation.decimal)) ?? -1;
}

function labelKey(label) {
  const text = String(label).normalize("NFC").trim().replace(/\s+/g, " ");
  const isPlain = (w) => w === w.toUpperCase() || w.slice(1) === w.slice(1).toLowerCase();
  const isWord = (text.match(/\p{L}+/gu) ?? []).every(isPlain);
  return ([...text].length > 2 && isWord) || /^no$/i.test(text) ? text.toLowerCase() : text;
}

function numberKey(cell, decimal) {
  const { value, unit } = numeralOf(cell, decimal) ?? {};
  if (!Number.isFinite(value)) return undefined;
  if (!Number.isInteger(value)) return value.toExponential() + unit;
  const digits = Number.isSafeInteger(value) ? undefined : /^([-+]?\d+)(?:\.0*)?$/.exec(cell)?.[1];
  return BigInt(digits ?? value) + unit;
}

// SHA-256 is spelt out, as a browser's own is asynchronous.
const PRIMES = Array.from({ length: 310 }, (_, i) => i + 2).filter((n, _, all) => all.every((d) => d >= n || n % d));
const fraction = (root) => ((root % 1) * 2 ** 32) | 0;
const ROUND_CONSTANTS = PRIMES.map((prime) => fraction(Math.cbrt(prime)));

function hashOf(key) {
  const text = new TextEncoder().encode(`mlpfit level ${key}`);
  const bytes = new Uint8Array(64 * Math.ceil((text.length + 9) / 64));
  const message = new DataView(bytes.buffer);
  bytes.set([...text, 0x80]);
  message.setUint32(bytes.length - 4, 8 * text.length);
  const turned = (x, ...counts) => counts.reduce((sum, n) => sum ^ ((x >>> n) | (x << (32 - n))), 0);
  let state = PRIMES.slice(0, 8).map((prime) => fraction(Math.sqrt(prime)));
  for (let start = 0; start < bytes.length; start += 64) {
    const w = Array.from({ length: 16 }, (_, i) => message.getInt32(start + 4 * i));
    let [a, b, c, d, e, f, g, h] = state;
    for (let i = 0; i < 64; i++) {
      const [x, y] = [w[i - 15], w[i - 2]];
      w[i] ??= (w[i - 16] + (turned(x, 7, 18) ^ (x >>> 3)) + w[i - 7] + (turned(y, 17, 19) ^ (y >>> 10))) | 0;
      const first = h + turned(e, 6, 11, 25) + ((e & f) ^ (~e & g)) + ROUND_CONSTANTS[i] + w[i];
      const second = turned(a, 2, 13, 22) + ((a & b) ^ (a & c) ^ (b & c));
      [a, b, c, d, e, f, g, h] = [(first + second) | 0, a, b, c, (d + first) | 0, e, f, g];
    }
    state = [a, b, c, d, e, f, g, h].map((word, i) => (word + state[i]) | 0);
  }
  return state.slice(0, 2).map((word) => (word >>> 0).toString(16).padStart(8, "0")).join("");
}
