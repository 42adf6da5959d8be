// For the JavaScript inside pmd.py, which `make lint` writes out to .tools/eslint, and for its tests.
import { createRequire } from "node:module";

const js = createRequire(new URL(".tools/eslint/", import.meta.url))("@eslint/js");
const names = ["console", "process", "setTimeout", "clearTimeout", "setInterval", "clearInterval", "__SETTINGS__"];

export default [
  js.configs.recommended,
  {
    languageOptions: { globals: Object.fromEntries(names.map((name) => [name, "readonly"])) },
    rules: { eqeqeq: "error", "no-shadow": "error", "no-var": "error" },
  },
];
