// Without input, prints the JSON schema of each type, by its name. Given {name: [value...]}, prints those that Zod refuses.
import { z as z3 } from "zod/v3";
import { z as z4 } from "zod/v4";
import { zodToJsonSchema } from "zod-to-json-schema";

function typesOf(z) {
  const tree = z.object({ label: z.enum(["a", "b"]), next: z.lazy(() => tree).nullable() });
  const point = z.object({ x: z.number().int() });
  return {
    long: z.string().min(1).max(5000),
    email: z.string().email(),
    uuid: z.string().uuid(),
    datetime: z.string().datetime(),
    date: z.string().date(),
    prefixed: z.string().startsWith("a b.").endsWith("!").max(12),
    password: z.string().regex(/^(?=.*[A-Z])(?=.*\d)(?!.*\s)[ -~]{4,8}$/),
    integer: z.number().int(),
    share: z.number().gt(0).lte(1),
    step: z.number().int().multipleOf(5).min(0).max(100),
    record: z.record(z.string(), z.boolean()),
    recordOfEnum: z.record(z.enum(["a", "b"]), z.boolean()),
    recordOfPattern: z.record(z.string().regex(/^k[0-9]$/), z.boolean()),
    tuple: z.tuple([z.boolean(), z.literal("x")]),
    list: z.array(z.null()).min(1).max(3),
    optional: z.object({ a: z.boolean().optional(), b: z.never().optional(), c: z.boolean().nullish() }),
    optionalItems: z.array(z.boolean().optional()).max(2),
    union: z.union([z.boolean(), z.literal(3), z.enum(["x"])]),
    tagged: z.discriminatedUnion("kind", [z.object({ kind: z.literal("a") }), z.object({ kind: z.literal("b"), point })]),
    reused: z.object({ from: point, to: point }),
    recursive: tree,
    defaulted: z.boolean().default(true).describe("On?"),
  };
}

const types = {};
for (const [version, z, schemaOf] of [[3, z3, zodToJsonSchema], [4, z4, z4.toJSONSchema]]) {
  for (const [name, type] of Object.entries(typesOf(z))) {
    const whole = z.object({ value: type });
    types[`${name} ${version}`] = { whole, schema: schemaOf(whole) };
  }
}

let input = "";
for await (const chunk of process.stdin) input += chunk;
if (input) {
  const values = Object.entries(JSON.parse(input)).flatMap(([name, list]) => list.map((value) => [name, value]));
  console.log(JSON.stringify(values.filter(([name, value]) => !types[name].whole.safeParse(value).success)));
} else {
  console.log(JSON.stringify(Object.fromEntries(Object.entries(types).map(([name, { schema }]) => [name, schema]))));
}
