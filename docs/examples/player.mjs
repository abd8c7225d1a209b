// A tic-tac-toe bot that runs the plain MlpJson of self_play.py.
//   echo '[[0,0,0,0,-1,0,0,0,0]]' | node player.mjs tic-tac-toe.json
import fs from "fs";

const net = JSON.parse(fs.readFileSync(process.argv[2]));
const LINES = ["012", "345", "678", "036", "147", "258", "048", "246"];

function forward(x) {
  return net.layers.reduce((input, { w, b }, layer) => {
    const z = b.map((bias, o) => input.reduce((sum, v, i) => sum + w[o * input.length + i] * v, bias));
    return layer < net.layers.length - 1 ? z.map((v) => Math.max(v, 0)) : z;
  }, x);
}

function worth(board) {
  if (LINES.some((line) => [...line].every((square) => board[square] === -1))) return -1;
  if (!board.includes(0)) return 0;
  const [guess] = forward([1, -1].flatMap((player) => board.map((mark) => +(mark === player))));
  return Math.min(Math.max(guess, -0.999), 0.999);
}

function bestMove(board) {
  const after = (at) => board.map((mark, i) => (i === at ? -1 : -mark));
  const left = board.map((mark, at) => (mark ? Infinity : worth(after(at))));
  return left.indexOf(Math.min(...left));
}

console.log(JSON.stringify(JSON.parse(fs.readFileSync(0)).map(bestMove)));
