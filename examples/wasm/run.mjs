import { strictEqual } from "node:assert";
import { readFileSync } from "node:fs";

const { instance } = await WebAssembly.instantiate(readFileSync(process.argv[2]));
strictEqual(instance.exports.exercise_pools(5000), 5000);
console.log("5000 allocations on wasm32, all intact");
