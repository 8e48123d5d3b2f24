// The search reads a leading dash as "leave this word out", and fails on two. Users search for flags, so drop them.
document.addEventListener("input", ({ target }) => {
  if (target.name === "q") target.value = target.value.replace(/(^|\s)-+/g, "$1");
});
