// An AI SDK chat route. The scripted model calls a tool, and answers with the content of a file.
// Prints its origin.
import { readFileSync } from "node:fs";
import { createServer } from "node:http";
import { json } from "node:stream/consumers";
import * as ai from "ai";
import { MockLanguageModelV4 } from "ai/test";
import { z } from "zod";

const readAnswer = () => readFileSync(process.argv[2], "utf8");
const usage = { inputTokens: { total: 9 }, outputTokens: { total: 9 } };

const model = new MockLanguageModelV4({
  doStream: async ({ prompt }) => {
    const hasToolResult = prompt.at(-1).role === "tool";
    const chunks = hasToolResult
      ? [
          { type: "text-start", id: "1" },
          ...readAnswer().split(/(?= )/).map((delta) => ({ type: "text-delta", id: "1", delta })),
          { type: "text-end", id: "1" },
        ]
      : [{ type: "tool-call", toolCallId: crypto.randomUUID(), toolName: "get_policy", input: "{}" }];
    const finishReason = { unified: hasToolResult ? "stop" : "tool-calls" };
    return { stream: ReadableStream.from([...chunks, { type: "finish", finishReason, usage }]) };
  },
});

const server = createServer(async (request, response) => {
  const { messages } = await json(request);
  const { stream } = ai.streamText({
    model,
    messages: await ai.convertToModelMessages(messages),
    tools: { get_policy: ai.tool({ inputSchema: z.object({}), execute: readAnswer }) },
    stopWhen: ai.isStepCount(2),
    telemetry: { isEnabled: false },
  });
  if (request.url === "/api/text") {
    ai.pipeTextStreamToResponse({ response, stream: ai.toTextStream({ stream }) });
  } else {
    ai.pipeUIMessageStreamToResponse({ response, stream: ai.toUIMessageStream({ stream }) });
  }
});
server.listen(0, "127.0.0.1", () => console.log(`http://127.0.0.1:${server.address().port}`));
