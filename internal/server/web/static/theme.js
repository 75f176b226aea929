// This runs before the first paint, so that a chosen theme does not flash the other.
document.documentElement.dataset.theme = localStorage.getItem("theme") ?? "";
