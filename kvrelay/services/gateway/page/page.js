// Whatever comes from the server or the model enters the document as a text node, never as markup.
// URLs are relative to the page, so that it works behind a proxy's prefix.
const POLL_INTERVAL_MS = 1000;
const QUERY_TIMEOUT_MS = 10_000;
const FOLLOW_DISTANCE_PX = 40; // A reader who is this near the chat's end follows new text.
const KV_PAGE_STATES = ["used", "cached", "quarantined", "free"];
const KV_TIERS = ["pool", "host", "disk", "peer"];
const VERDICTS = { served: "The served reply was wrong.", replay: "The replay was wrong." };
const MISMATCHES_SHOWN = 3;
const SIZE_UNITS = ["B", "kB", "MB", "GB", "TB"];
const BASE_URL = location.origin + location.pathname.replace(/\/?$/, "/");

let apiKey = "";
let messages = [];
let currentReply = null; // the AbortController of the reply that is coming in

// Formatting

const byId = (id) => document.getElementById(id);

function div(className, ...children) {
  const element = document.createElement("div");
  element.className = className;
  element.append(...children);
  return element;
}

const formatCount = (count) => count.toLocaleString("en");

function formatTime(seconds) {
  if (seconds >= 1) return `${seconds.toFixed(2)} s`;
  const decimals = seconds < 0.01 ? 1 : 0;
  return `${(seconds * 1000).toFixed(decimals)} ms`;
}

function formatSize(bytes) {
  const thousands = Math.floor(Math.log10(Math.max(bytes, 1)) / 3);
  const unit = Math.min(thousands, SIZE_UNITS.length - 1);
  const decimals = unit > 0 ? 1 : 0;
  return `${(bytes / 1000 ** unit).toFixed(decimals)} ${SIZE_UNITS[unit]}`;
}

// Returns a bar that is divided among `parts`, and its legend. A part's name is also its CSS class.
function stackedBar(parts) {
  const total = parts.reduce((sum, part) => sum + part.amount, 0);
  const segments = parts.filter((part) => part.amount > 0).map((part) => {
    const segment = div(part.name);
    segment.style.flexGrow = (100 * part.amount) / total;
    return segment;
  });
  const labels = parts.map((part) => div(part.name, `${part.name} ${part.label}`));
  return [div("bar", ...segments), div("legend", ...labels)];
}

// Calling the gateway

async function request(path, options) {
  const headers = { "content-type": "application/json" };
  if (apiKey) headers.authorization = `Bearer ${apiKey}`;
  const response = await fetch(BASE_URL + path, { ...options, headers });
  if (response.ok) return response;
  if (response.status === 401) {
    byId("unlock").hidden = false;
    throw new Error(apiKey ? "That key is wrong." : "This server needs its API key.");
  }
  const body = await response.json().catch(() => null);
  throw new Error(body?.error?.message ?? `The server answered with HTTP ${response.status}.`);
}

async function getJson(path) {
  const response = await request(path, { signal: AbortSignal.timeout(QUERY_TIMEOUT_MS) });
  return response.json();
}

// Yields the chunks of a streamed chat completion.
async function* readChunks(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  while (true) {
    const { done, value } = await reader.read();
    if (done) throw new Error("The reply was cut off.");
    const events = (unfinished + value).split("\n\n");
    unfinished = events.pop();
    for (const event of events) {
      if (event === "data: [DONE]") return;
      if (event.startsWith("data: ")) yield JSON.parse(event.slice("data: ".length));
    }
  }
}

function errorMessage(error) {
  const isNetworkError = ["TypeError", "TimeoutError"].includes(error.name);
  return isNetworkError ? "The gateway does not answer." : error.message;
}

// The workers

function tierRow(name, tier) {
  const held = name === "peer" ? "" : `${formatSize(tier.bytes)} of ${formatSize(tier.capacity_bytes)}`;
  const copied = [tier.bytes_read, tier.bytes_written].map(name === "pool" ? () => "" : formatSize);
  const cells = [name, held, formatCount(tier.hits), ...copied];
  const row = div("tier", ...cells.map((cell) => div("", cell)));
  if (tier.failures) row.append(div("error", `${name}: ${formatCount(tier.failures)} failed or late`));
  return row;
}

function tierTable(tiers) {
  const titles = ["tier", "holds", "page hits", "read", "written"].map((title) => div("", title));
  const rows = KV_TIERS.filter((name) => tiers[name]).map((name) => tierRow(name, tiers[name]));
  return div("tiers quiet", div("tier-titles", ...titles), ...rows);
}

function workerCard(worker) {
  const { blocks, transfer } = worker;
  const card = div("worker", div("title", worker.id, div(worker.state, worker.state)));
  if (worker.problem) card.append(div("error", worker.problem));
  const hasAnswered = blocks.total > 0;
  if (!hasAnswered) return card;
  const transferred = worker.role === "prefill"
    ? `${formatSize(transfer.bytes_sent)} sent`
    : `${formatSize(transfer.bytes_received)} received`;
  const facts = [`${worker.running} running`, `${worker.waiting} waiting`, transferred, worker.kernels];
  const pages = KV_PAGE_STATES.map((state) => ({
    name: state,
    amount: blocks[state],
    label: formatCount(blocks[state]),
  }));
  card.append(div("quiet", facts.join(" · ")), ...stackedBar(pages), tierTable(worker.tiers));
  return card;
}

// The audits

function describeMismatch(mismatch) {
  const sentences = [
    `${mismatch.time} ${mismatch.request_id}, served by ${mismatch.served_by.join(" and ")} ` +
      `and replayed by ${mismatch.replayed_by}, differs in ${mismatch.difference}.`,
    VERDICTS[mismatch.wrong_side] ?? "It is not known which was wrong.",
  ];
  if (mismatch.dropped.length) sentences.push(`Caches dropped: ${mismatch.dropped.join(", ")}.`);
  return sentences.join(" ");
}

function showAudits(audits) {
  const counts = ["matched", "mismatched", "skipped", "open"]
    .map((name) => `${formatCount(audits[name])} ${name}`);
  const share = audits.fraction.toLocaleString("en", { style: "percent", maximumSignificantDigits: 3 });
  byId("audits").textContent = audits.fraction
    ? `Audits of ${share} of replies: ${counts.join(" · ")}`
    : "Audits are off.";

  const replies = audits.mismatched === 1
    ? "1 reply differed from its"
    : `${formatCount(audits.mismatched)} replies differed from their`;
  const newest = audits.recent_mismatches.slice(-MISMATCHES_SHOWN).reverse();
  const lines = [`Audit mismatch: ${replies} replay.`, ...newest.map(describeMismatch)];
  const banner = byId("mismatches");
  banner.hidden = !audits.mismatched;
  // It is written only on a change, so that it is announced once and its text can be selected.
  if (audits.mismatched && banner.textContent !== lines.join("")) {
    banner.replaceChildren(...lines.map((line) => div("", line)));
  }
}

// The whole cluster

async function refreshCluster() {
  let problem = "";
  try {
    const { redis, requests, workers, audits } = await getJson("cluster");
    byId("unlock").hidden = true;
    byId("summary").textContent = `${requests.open} open · ${requests.queued} queued · ` +
      `${requests.migrations} moved · Redis: ${redis}`;
    byId("workers").replaceChildren(...workers.map(workerCard));
    byId("workers").className = "";
    showAudits(audits);
    const canServe = workers.some((worker) => worker.role === "decode" && worker.state === "ready");
    if (canServe) {
      const models = await getJson("v1/models");
      byId("model").textContent = models.data[0].id;
    } else {
      problem = "No decode worker is ready.";
    }
  } catch (error) {
    problem = errorMessage(error);
    byId("workers").className = "stale";
  }
  // A screen reader announces an alert whenever it is written, so it is written only on a change.
  if (byId("problem").textContent !== problem) byId("problem").textContent = problem;
  byId("problem").hidden = !problem;
}

// The chat

function timeline(choice, usage) {
  const stages = choice.timeline.map((stage) => ({
    name: stage.name,
    amount: stage.duration_s,
    label: formatTime(stage.duration_s) + (stage.bytes ? ` (${formatSize(stage.bytes)})` : ""),
  }));
  const workers = new Set(choice.timeline.map((stage) => stage.worker).filter(Boolean));
  const cachedTokens = usage.prompt_tokens_details.cached_tokens;
  const lengthNote = choice.finish_reason === "length" ? " (the context is full)" : "";
  const facts = [
    `${formatCount(usage.prompt_tokens)} tokens in (${formatCount(cachedTokens)} cached)`,
    `${formatCount(usage.completion_tokens)} out${lengthNote}`,
    [...workers].join(" → "),
  ];
  return div("timeline", ...stackedBar(stages), div("quiet", facts.join(" · ")));
}

// Appends to an element of the chat, and scrolls along unless the reader has scrolled up.
function appendToChat(parent, child) {
  const chat = byId("chat");
  const isAtEnd = chat.scrollHeight - chat.scrollTop - chat.clientHeight < FOLLOW_DISTANCE_PX;
  parent.append(child);
  if (isAtEnd) chat.scrollTop = chat.scrollHeight;
}

async function ask(question) {
  const chat = byId("chat");
  const reasoning = div("reasoning quiet");
  const text = div("text");
  const reply = div("reply", reasoning, text);
  const history = messages; // Clear starts another list, which this turn must not join.
  const userMessage = { role: "user", content: question };
  chat.append(div("question", question), reply);
  chat.scrollTop = chat.scrollHeight;
  setCurrentReply(new AbortController());
  try {
    const response = await request("v1/chat/completions", {
      method: "POST",
      signal: currentReply.signal,
      body: JSON.stringify({
        messages: [...history, userMessage],
        stream: true,
        stream_options: { include_usage: true },
        return_timeline: true,
      }),
    });
    let lastChoice;
    for await (const chunk of readChunks(response)) {
      if (chunk.error) throw new Error(chunk.error.message);
      for (const choice of chunk.choices) {
        appendToChat(reasoning, choice.delta.reasoning ?? "");
        appendToChat(text, choice.delta.content ?? "");
        lastChoice = choice;
      }
      if (chunk.usage) appendToChat(reply, timeline(lastChoice, chunk.usage));
    }
  } catch (error) {
    const wasStopped = error.name === "AbortError";
    appendToChat(reply, wasStopped ? div("quiet", "Stopped.") : div("error", errorMessage(error)));
  }
  if (text.textContent) history.push(userMessage, { role: "assistant", content: text.textContent });
  setCurrentReply(null);
}

function setCurrentReply(controller) {
  currentReply = controller;
  byId("send").hidden = Boolean(controller);
  byId("stop").hidden = !controller;
}

// The controls

byId("ask").addEventListener("submit", (event) => {
  event.preventDefault();
  const question = byId("message").value.trim();
  if (!question || currentReply) return;
  byId("message").value = "";
  ask(question);
});
byId("message").addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  byId("ask").requestSubmit();
});
byId("stop").addEventListener("click", () => currentReply?.abort());
byId("clear").addEventListener("click", () => {
  currentReply?.abort();
  messages = [];
  byId("chat").replaceChildren();
});
byId("unlock").addEventListener("submit", (event) => {
  event.preventDefault();
  // No key has other characters than printable ASCII, and fetch would refuse them in a header.
  apiKey = byId("key").value.trim().replace(/[^!-~]/g, "?");
  refreshCluster();
});

while (true) {
  if (!document.hidden) await refreshCluster();
  await new Promise((resolve) => setTimeout(resolve, POLL_INTERVAL_MS));
}
