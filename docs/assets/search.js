// Lets a reader search for a flag. The search takes a leading dash for an operator, and fails on two.
const query = document.querySelector("[data-md-component=search-query]");
query.addEventListener("input", () => {
  const words = query.value.replace(/(^|\s)-+(?=\w)/g, "$1");
  if (words !== query.value) {
    query.value = words;
  }
});
