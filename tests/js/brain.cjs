// Loads each file in brain.js and runs its rows. Without OpenGL bindings, gpu.js runs on the CPU.
const fs = require("fs");
const brain = require("brain.js");

function run({ file, x }) {
  const stored = JSON.parse(fs.readFileSync(file));
  if (stored.type === "NeuralNetwork") {
    const net = new brain.NeuralNetwork().fromJSON(stored);
    return x.map((row) => net.run(row)).map((y) => (y.buffer ? Array.from(y) : y));
  }
  const net = brain.FeedForward.fromJSON(stored);
  net.initialize();
  return x.map((row) => Array.from(net.run(row), (cell) => cell[0]));
}

console.log(JSON.stringify(JSON.parse(fs.readFileSync(0)).map(run)));
