// Usage: node cache.js save|restore PATH KEY. A restore takes KEY as a prefix, and prints the key it matched.
import { restoreCache, saveCache } from "@actions/cache";

const [verb, path, key] = process.argv.slice(2);
const result = verb === "save" ? await saveCache([path], key) : await restoreCache([path], `${key}none`, [key]);
console.log(`result=${result}`);
