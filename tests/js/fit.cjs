// The benchmark's JavaScript peers. The first line of input is the job, and each later line asks
// for one fit. Each is answered by a line with the fitted [kernel, bias] of every layer.
const readline = require("readline");

async function tensorflow({ weights, x, y, epochs, batchSize, lr }) {
  const tf = require("@tensorflow/tfjs");
  require("@tensorflow/tfjs-backend-wasm");
  await tf.setBackend("wasm");
  const layers = weights.map(([kernel, bias], i) =>
    tf.layers.dense({
      inputShape: [kernel.length],
      units: bias.length,
      activation: i < weights.length - 1 ? "relu" : "linear",
    }),
  );
  const model = tf.sequential({ layers });
  const [xs, ys, ...start] = [x, y, ...weights.flat()].map((values) => tf.tensor(values));
  return async () => {
    model.setWeights(start);
    model.compile({ optimizer: tf.train.adam(lr), loss: "meanSquaredError" });
    await model.fit(xs, ys, { epochs, batchSize, verbose: 0, yieldEvery: "never" });
    return layers.map((layer) => layer.getWeights().map((tensor) => tensor.arraySync()));
  };
}

// It has no batches, and one activation for all layers, so it does the nearest job that it can.
async function brainjs({ weights, x, y, epochs }) {
  const { NeuralNetwork } = require("brain.js");
  const hiddenLayers = weights.slice(0, -1).map(([, bias]) => bias.length);
  const rows = x.map((row, i) => ({ input: Float32Array.from(row), output: Float32Array.from(y[i]) }));
  return async () => {
    const net = new NeuralNetwork({ hiddenLayers, activation: "tanh" });
    net.train(rows, { iterations: epochs, learningRate: 0.01, errorThresh: 1e-12 });
    const transposed = (matrix) => matrix[0].map((_, i) => matrix.map((row) => row[i]));
    return net.toJSON().layers.slice(1).map((layer) => [transposed(layer.weights), layer.biases]);
  };
}

(async () => {
  let fit;
  for await (const line of readline.createInterface({ input: process.stdin })) {
    if (fit) console.log(JSON.stringify(await fit()));
    else fit = await { tensorflow, brainjs }[process.argv[2]](JSON.parse(line));
  }
})();
