// Stands between the page and its replies, so that a test decides when each word arrives.
//
//   valve.allowed = n     lets n more of the real server's pieces of text through, and holds the rest
//   valve.scripted = true answers the next request with what the test passes to valve.say and valve.end,
//                         since the tiny model writes no Markdown
//
// It also keeps the bodies that the page posts, in sessionStorage.posted, since Firefox does not report them.
{
  const realFetch = window.fetch;
  const valve = { allowed: Infinity, holdsProgress: false, scripted: false };
  const encode = (event) => new TextEncoder().encode(`${event}\n\n`);
  const until = async (condition) => {
    while (!condition()) await new Promise((resolve) => setTimeout(resolve, 10));
  };

  const script = (controller) => {
    const send = (choice) => controller.enqueue(encode(`data: ${JSON.stringify({ choices: [choice] })}`));
    valve.scripted = false;
    valve.say = (content) => send({ delta: { content } });
    valve.end = () => {
      send({ delta: {}, finish_reason: "stop" });
      controller.close();
      valve.say = null;
    };
  };

  const relay = async (response, controller, signal) => {
    valve.breakOff = () => controller.error(new TypeError("network error"));
    for (const event of (await response.text()).split("\n\n")) {
      if (/"(reasoning_)?content": ?"[^"]/.test(event)) {
        await until(() => valve.allowed > 0 || signal.aborted);
        if (signal.aborted) return;
        valve.allowed -= 1;
      }
      try {
        controller.enqueue(encode(event));
      } catch {
        return;
      }
      if (event.includes("prompt_progress")) await until(() => !valve.holdsProgress);
    }
    controller.close();
  };

  window.valve = valve;
  window.fetch = async (path, options) => {
    if (typeof options?.body === "string") {
      const body = { ...JSON.parse(options.body), data: undefined }; // a file's would not fit
      sessionStorage.posted = JSON.stringify([...JSON.parse(sessionStorage.posted ?? "[]"), [path, body]]);
    }
    const isWanted = valve.scripted || valve.holdsProgress || valve.allowed < Infinity;
    if (!path.endsWith("completions") || !isWanted) return realFetch(path, options);
    const { signal } = options;
    const response = valve.scripted ? null : await realFetch(path, options);
    const start = (controller) => {
      signal.addEventListener("abort", () => controller.error(signal.reason));
      if (response) relay(response, controller, signal);
      else script(controller);
    };
    return new Response(new ReadableStream({ start }));
  };
}
