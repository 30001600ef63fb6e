"""Cues that the parrot knows, and its replies."""

PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "get_weather", "description": "Get the weather.", "parameters": PARAMETERS}
TOOLS = [{"type": "function", "function": WEATHER}]
ASK = {"role": "user", "content": "What is the weather in Porto?"}
THOUGHT = "The user wants current weather, so I should ask the tool.\n"
RESULT = {"role": "tool", "content": '{"sky": "clear", "celsius": 18}'}
ANSWER = "It is clear in Porto, at 18 degrees Celsius."
HELLO = {"role": "user", "content": "Hello!"}
GREETING = "Hello! How can I help you today?"
RIDDLE = {"role": "user", "content": "Solve the snail riddle."}
SOLUTION = "The snail gets out on the eighth day."
LEGS = {"role": "user", "content": "Count the legs as JSON."}
TOTAL = {
    "type": "object",
    "properties": {"total": {"type": "integer", "minimum": 0, "maximum": 99}},
    "required": ["total"],
    "additionalProperties": False,
}
