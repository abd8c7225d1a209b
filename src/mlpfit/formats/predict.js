const COLUMNS = NET.inputs?.columns;
const KEYS = new Map(NET.inputs?.names?.map((name) => [name, folded(name)]));
const STEPS = NET.operations.map((step) =>
  step.b ? { ...step, w: step.starts ? unpacked(step.w) : Float32Array.from(step.w), b: Float32Array.from(step.b) } : step,
);

/** The names of the columns or keys that the net reads, or null. */
export const inputs = NET.inputs?.names ?? COLUMNS?.map((column) => column.name) ?? null;
/** The names of the targets or keys that it predicts, or null. */
export const outputs = NET.outputs?.names ?? NET.outputs?.targets.map((t) => t.name) ?? null;
/** A classifier's labels, or null. Several targets give a list of labels for each. */
export const classes = NET.classes.length > 1 ? NET.classes : (NET.classes[0] ?? null);
const POSITIVES = NET.classes.map((labels, i) => (labels.length === 2 && !NET.isMultilabel ? labels[NET.positives[i]] : null));
/** The one of two classes that a threshold is about, or null. Several targets give a list of those. */
export const positive = POSITIVES.length > 1 ? POSITIVES : (POSITIVES[0] ?? null);

/** A row gives an array of outputs, and a list of rows a list of those.
 *  A row is an array of numbers, or an object if the net names its inputs. */
export const predict = overRows(forward);
/** The probability of each class. Those of several targets stand side by side. */
export const predictProba = overRows((row) => probabilities(row).flat());
/** The likeliest class, or one for each of several targets. With `{ threshold }`, it is the
 *  `positive` class wherever its probability is that or more. A multi-label net gives
 *  a 0 or 1 for each of its labels. */
export const predictLabels = overRows((row, { threshold }) => {
  if (NET.isMultilabel) return probabilities(row)[0].map((p) => pick([1 - p, p], 1, threshold));
  const picks = probabilities(row).map((p, i) => NET.classes[i][pick(p, NET.positives[i], threshold)]);
  return picks.length > 1 ? picks : picks[0];
});
/** `[low, high]`, each like `predict`'s answer. A share `{ level }` of actual values lies between. */
export const predictInterval = overRows((row, { level = 0.9 }) => {
  if (!NET.errors) throw new Error("This net has no held-out errors to give intervals from.");
  if (!(level > 0 && level < 1)) throw fault("level", level, "between 0 and 1");
  const ends = forward(row).map((value, i) => interval(value, NET.errors[i], level));
  return [ends.map(([low]) => low), ends.map(([, high]) => high)];
});
export default predict;

function overRows(answer) {
  const takesOptions = answer.length > 1;
  const isList = (x) => Array.isArray(x) && (!x.length || (x[0] && typeof x[0] === "object"));
  return (x, given) => {
    const options = takesOptions ? checked(given) : {};
    return isList(x) ? x.map((row) => answer(row, options)) : answer(x, options);
  };
}

function checked(options = {}) {
  if (Number.isInteger(options)) return {}; // `rows.map(predictLabels)` passes each row's index.
  if (!options || typeof options !== "object") throw fault("The second argument", options, "{ threshold } or { level }");
  const unknown = Object.keys(options).find((key) => key !== "threshold" && key !== "level");
  if (unknown !== undefined) throw fault("An option", unknown, "threshold or level");
  return options;
}

function pick(p, place, threshold) {
  if (threshold === undefined) return p.indexOf(largest(p));
  if (p.length !== 2) throw new Error(`threshold decides between two classes, but the net has ${p.length}.`);
  if (!(threshold >= 0 && threshold <= 1)) throw fault("threshold", threshold, "from 0 to 1");
  return p[place] >= threshold ? place : 1 - place;
}

function interval(value, { errors, at, spread, least = -Infinity, most = Infinity }, level) {
  const outside = Math.floor(((errors.length + 1) * (1 - level)) / 2 + 1e-9);
  if (!outside) throw fault("level", level, `lower, as the net has only ${errors.length} held-out errors`);
  const i = at.findIndex((knot) => knot > value);
  const share = (value - at[i - 1]) / (at[i] - at[i - 1]);
  const size = i > 0 ? spread[i - 1] + share * (spread[i] - spread[i - 1]) : spread.at(i);
  const ends = [Math.min(errors[outside - 1], 0), Math.max(errors.at(-outside), 0)];
  return ends.map((error) => clip(value + error * size, least, most));
}

// The net

const each = (f) => (z, step) => z.map((value) => f(value, step));
const clip = (x, low, high) => Math.min(Math.max(x, low), high);
const largest = (z) => z.reduce((a, b) => Math.max(a, b));
const total = (z) => z.reduce((a, b) => a + b);
const sigmoid = (x) => 1 / (1 + Math.exp(-x));
const softplus = (x) => Math.max(x, 0) + Math.log1p(Math.exp(-Math.abs(x)));
const softmax = (z) => logSoftmax(z).map(Math.exp);

function logSoftmax(z) {
  const top = largest(z);
  const shift = Math.log(total(z.map((x) => Math.exp(x - top))));
  return z.map((x) => x - top - shift);
}

function normalCdf(x) {
  if (Math.abs(x) > 8) return x > 0 ? 1 : 0;
  let sum = 0;
  for (let term = x, n = 3; sum + term !== sum && n < 999; term *= (x * x) / n, n += 2) sum += term;
  return 0.5 + (sum * Math.exp((-x * x) / 2)) / Math.sqrt(2 * Math.PI);
}

const ACTIVATIONS = {
  relu: each((x) => Math.max(x, 0)),
  relu6: each((x) => clip(x, 0, 6)),
  leaky_relu: each((x, { alpha }) => (x >= 0 ? x : alpha * x)),
  elu: each((x) => (x > 0 ? x : Math.expm1(x))),
  selu: each((x) => 1.0507009873554805 * (x > 0 ? x : 1.6732632423543772 * Math.expm1(x))),
  sigmoid: each(sigmoid),
  hard_sigmoid: each((x) => clip(0.2 * x + 0.5, 0, 1)),
  tanh: each(Math.tanh),
  softplus: each(softplus),
  softsign: each((x) => x / (1 + Math.abs(x))),
  swish: each((x) => x * sigmoid(x)),
  mish: each((x) => x * Math.tanh(softplus(x))),
  gelu: each((x) => x * normalCdf(x)),
  gelu_new: each((x) => x * sigmoid(Math.sqrt(8 / Math.PI) * (x + 0.044715 * x ** 3))),
  sin: each(Math.sin),
  softmax,
  log_softmax: logSoftmax,
};

const OPERATIONS = {
  affine: (x, { starts, ends, w, b }) => {
    let at = 0;
    return Array.from(b, (sum, o) => {
      for (let i = starts[o]; i < ends[o]; i++) sum += w[at++] * x[i];
      return sum;
    });
  },
  norm: (x, { w, b, centres, epsilon }) => {
    const mean = centres ? total(x) / x.length : 0;
    const deviation = Math.sqrt(total(x.map((value) => (value - mean) ** 2)) / x.length + epsilon);
    return x.map((value, i) => ((value - mean) / deviation) * w[i] + b[i]);
  },
  activation: (x, step) => ACTIVATIONS[step.name](x, step),
  fork: (x, { layer }, forked) => (forked[layer] = x),
  join: (x, { layer }, forked) => x.map((value, i) => value + forked[layer][i]),
};

function unpacked(text) {
  const values = [];
  [...NET.digits].forEach((digit, value) => (values[digit.charCodeAt(0)] = value));
  const bits = new Uint32Array(text.length / 5).map((_, i) => {
    let whole = 0;
    for (let at = 5 * i; at < 5 * i + 5; at++) whole = whole * NET.digits.length + values[text.charCodeAt(at)];
    return whole;
  });
  return new Float32Array(bits.buffer);
}

function forward(row) {
  const forked = [];
  return STEPS.reduce((x, step) => OPERATIONS[step.kind](x, step, forked), numbersOf(row));
}

// What is left to do to the outputs of one target, to make them probabilities.
const CONVERSIONS = {
  sigmoid: each(sigmoid),
  softmax,
  share: (z) => z.map((p) => p / total(z)),
};

function probabilities(row) {
  if (!classes) throw new Error("This net has no classes. Use predict.");
  const out = forward(row);
  const convert = CONVERSIONS[NET.conversion] ?? ((z) => z);
  if (out.length === 1) {
    const [second] = convert(out);
    return [[1 - second, second]];
  }
  return NET.classes.map((labels) => convert(out.splice(0, labels.length)));
}

// From a row to the first layer's inputs

function numbersOf(given) {
  const isRecord = typeof given?.input === "object" && given.input && !(given.input instanceof Date);
  const fields = isRecord ? given.input : given;
  const row = fields instanceof Map ? Object.fromEntries(fields) : fields;
  let x;
  if (Array.isArray(row) || ArrayBuffer.isView(row)) x = Array.from(row);
  else if (!inputs || !row || typeof row !== "object") throw fault("A row", row, "an array");
  else if (COLUMNS) x = COLUMNS.flatMap((column) => encode(column, cellOf(row, column)));
  else x = valuesOf(row);
  if (x.length !== NET.sizes[0]) throw fault("A row's length", x.length, NET.sizes[0]);
  return x.map((value, i) => {
    const raw = typeof value === "number" || typeof value === "boolean" ? +value : NaN;
    const scaled = NET.scaling && Number.isFinite(raw) ? scale(raw, i) : raw;
    if (!Number.isFinite(Math.fround(scaled))) throw fault(`Input ${i}`, value, "a finite number");
    return Math.fround(scaled);
  });
}

// An absent key is 0, unless the row has a near spelling of it. mlpfit has the same rules in Python.
function valuesOf(row) {
  const absent = inputs.filter((name) => !Object.hasOwn(row, name));
  const unknown = absent.length ? Object.keys(row).filter((key) => !KEYS.has(key)) : [];
  const byFolded = new Map(unknown.map((key) => [folded(key), key]));
  // A row that lacks more keys is sparse, as counts of words are, and there a near spelling is another key.
  const mayBeTypos = absent.length <= 8 ? unknown : [];
  for (const name of unknown.length ? absent : []) {
    const isNear = (key) => isTypo(folded(key), KEYS.get(name)) && subscripts(key) === subscripts(name);
    const key = byFolded.get(KEYS.get(name)) ?? mayBeTypos.find(isNear);
    if (key === undefined) continue;
    const [found, wanted] = [key, name].map((text) => JSON.stringify(text));
    throw new Error(`A row has ${found}, which the net does not know, and lacks ${wanted}. Correct the key, or give ${wanted} as well.`);
  }
  return inputs.map((name) => (Object.hasOwn(row, name) ? row[name] : 0));
}

// A key in lower case and without separators. Those between digits stay, and so does a minus sign.
function folded(key) {
  const separators = /(?!^-\d)(?:(?<!\d)[\s_.-]|[\s_.-](?!\d))/g;
  return key.normalize("NFKC").toLowerCase().replace(separators, "").replace(/[\s-]/g, "_") || key;
}

// Numbers and lone letters tell the keys of one family apart: sensor12, pos_x, playerA.
function subscripts(key) {
  return String(key.match(/\d+|(?<![A-Z])(?:(?<![a-z])[a-z]|[A-Z])(?![A-Za-z])/g)).toLowerCase();
}

function isTypo(one, other) {
  const [short, long] = [[...one], [...other]].sort((a, b) => a.length - b.length);
  const rest = (letters, start) => letters.slice(start).join("");
  const i = long.findIndex((letter, at) => letter !== short[at]);
  const isAsLong = short.length === long.length;
  // Another first letter makes another word, as in height and weight.
  const isOneOff = isAsLong ? i > 0 && rest(short, i + 1) === rest(long, i + 1) : rest(short, i) === rest(long, i + 1);
  const isSwapped = isAsLong && rest(short, i) === long[i + 1] + long[i] + rest(long, i + 2);
  const isDoubled = !isAsLong && isOneOff && long[i] === long[i - 1];
  return ((isSwapped || isDoubled) && short.length >= 3) || (isOneOff && long.length >= 5);
}

function scale(raw, i) {
  const { offset, scale: factor, clip: limit = Infinity } = NET.scaling;
  return clip((raw - offset[i]) * factor[i], -limit, limit);
}

function fault(place, found, wanted) {
  const shown = typeof found === "string" ? JSON.stringify(found) : String(found);
  return new Error(`${place} is ${shown}, but must be ${wanted}.`);
}
