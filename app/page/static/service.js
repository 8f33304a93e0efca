// Calls the service, with the key if one was given.

import { toJson } from "./numbers.js";
import { readStored, store } from "./storage.js";

export const MAX_REPLY_NUMBERS = 2e6;

const KEY_ITEM = "tapewire key";
const TYPING_PAUSE_MS = 120;
const TRY_LATER = new Set([429, 502, 503, 504]);

/** A fault to show to the user, as opposed to a bug in the page. One in the formula has a `place`. */
export class Problem extends Error {
  constructor(message, place = null) {
    super(message);
    this.place = place;
  }
}

/** The service has read the request, and would refuse it again. */
export class Refusal extends Problem {}

/** The service is down or busy. Nothing is wrong with the request. */
export class Outage extends Problem {}

export class KeyNeeded extends Problem {}

/** Tells of `unauthenticated` replies. */
export const events = new EventTarget();

let currentKey = readStored(KEY_ITEM) ?? "";

export const hasKey = () => currentKey !== "";

export function setKey(text) {
  currentKey = text;
  store(KEY_ITEM, text);
}

/** `path` is relative to the page, so a proxy may serve both under a prefix. A Blob goes as it is. */
export async function call(method, path, body, { key = currentKey, ...options } = {}) {
  // A header holds bytes, and the service compares them with the key's UTF-8.
  const bytes = String.fromCharCode(...new TextEncoder().encode(key));
  const headers = key ? { Authorization: `Bearer ${bytes}` } : {};
  const isJson = body !== undefined && !(body instanceof Blob);
  if (isJson) headers["Content-Type"] = "application/json";
  const request = { method, headers, body: isJson ? toJson(body) : body, cache: "no-store", ...options };
  let reply, answer;
  try {
    reply = await fetch(path, request);
    answer = await reply.json();
  } catch {
    options.signal?.throwIfAborted();
    // A proxy in front of the service refuses in a format of its own.
    if (reply?.status === 413) throw new Refusal("A proxy in front of the service refused this much data (status 413).");
    const Kind = reply && !reply.ok && !TRY_LATER.has(reply.status) ? Problem : Outage;
    throw new Kind(`The service does not answer${reply ? `: a reply of status ${reply.status} is not JSON` : ""}.`);
  }
  options.signal?.throwIfAborted();
  if (reply.ok) return answer;
  if (reply.status === 401) {
    if (key === currentKey) events.dispatchEvent(new Event("unauthenticated"));
    throw new KeyNeeded("The service needs a key. Give it at the top of the page.");
  }
  const Kind = TRY_LATER.has(reply.status) ? Outage : [400, 413].includes(reply.status) ? Refusal : Problem;
  const place = answer.column && { line: answer.line, column: answer.column };
  throw new Kind(answer.detail ?? `The service answered with status ${reply.status}.`, place);
}

/**
 * Makes a function that runs `work(signal)` after a pause in typing. Each call aborts the one before it,
 * so a late reply is never shown.
 */
export function latestOnly(work, onError) {
  let controller;
  return async () => {
    controller?.abort();
    const { signal } = (controller = new AbortController());
    await new Promise((resume) => setTimeout(resume, TYPING_PAUSE_MS));
    try {
      if (!signal.aborted) await work(signal);
    } catch (error) {
      if (signal.aborted) return;
      onError(error);
      if (!(error instanceof Problem)) throw error;
    }
  };
}
