const form = document.querySelector("#gallery form");
const figures = [...document.querySelectorAll("#gallery figure")];

function applyFilter() {
  const label = form.elements.label.value;
  const kind = form.elements.kind.value;
  for (const figure of figures) {
    figure.hidden = true;
    for (const shape of figure.querySelectorAll("g")) {
      const isError = !["label", "correct"].includes(shape.dataset.kind);
      const hasClass = !label || shape.dataset.labels.split(" ").includes(label);
      const isSelected = hasClass && (!kind || !isError || shape.dataset.kind === kind);
      shape.classList.toggle("dimmed", !isSelected);
      if (isError && isSelected) figure.hidden = false;
    }
  }
  const visibleCount = figures.filter((figure) => !figure.hidden).length;
  form.querySelector("output").value = `${visibleCount} of ${figures.length} images`;
}

for (const figure of figures) {
  const toggleSize = () => {
    figure.classList.toggle("enlarged");
    figure.scrollIntoView({ block: "nearest" });
  };
  figure.querySelector(".picture").addEventListener("click", toggleSize);
  figure.addEventListener("keydown", (event) => event.key === "Enter" && toggleSize());
}
form.addEventListener("change", applyFilter);
window.addEventListener("pageshow", applyFilter);
