// Appended to the page of data/version_1.csv by in_browser.cmake. Events go to whichever element
// the browser finds at a point, as a mouse's would.
(() => {
  const byId = (id) => document.getElementById(id);
  const expect = (what, actual, wanted) => {
    if (!String(actual).includes(wanted)) throw new Error(`${what}: ${actual}, not ${wanted}`);
  };
  const send = (type, id, across, up, extra = {}) => {
    const box = byId(id).getBoundingClientRect();
    const clientX = box.left + 78 + across * (box.width - 90);
    const clientY = box.bottom - 24 - up * (box.height - 42);
    const Event = type === "wheel" ? WheelEvent : PointerEvent;
    document.elementFromPoint(clientX, clientY).dispatchEvent(
      new Event(type, { clientX, clientY, bubbles: true, cancelable: true, ...extra }));
  };
  const hover = (id, across, up) => {
    send("pointermove", id, across, up);
    return byId("tooltip").hidden ? "no tooltip" : byId("tooltip").textContent;
  };
  const drag = (id, from, to) => {
    send("pointerdown", id, ...from);
    send("pointermove", id, ...to);
    send("pointerup", id, ...to);
  };
  const painted = (across, up) => {
    const map = byId("map");
    const [x, y] = [78 + across * (map.width - 90), map.height - 24 - up * (map.height - 42)];
    return map.getContext("2d").getImageData(x, y, 1, 1).data[3] > 0;
  };
  const range = () => byId("range").textContent;
  const markup = '</script><img src=x onerror="window.injected=1"><!--';

  function check() {
    expect("figures", byId("figures").textContent, "Peak live8.0 MiBPeak reserved12.0 MiB");
    expect("largest blocks", [...document.querySelectorAll("td.label")].map((c) => c.textContent),
           `weights, "fp16",${markup},two\nlines`);
    expect("chart hover", hover("bytes", 2.5 / 8, 0.5), "Live 8 MiB\nReserved 12 MiB");
    expect("map hover", hover("map", 0.1, 0.2), 'weights, "fp16"\nAddress 0x7f0000000000');
    expect("markup hover", hover("map", 0.5, 0.8), markup);
    expect("injected", [document.images.length, window.injected], "0,");
    expect("hover on nothing", hover("map", 0.1, 0.8), "no tooltip");
    expect("pixels", [painted(0.1, 0.2), painted(0.1, 0.8)], "true,false");

    drag("bytes", [0.3, 0.5], [0.82, 0.5]);
    expect("drag", range(), "Calls 2 to 7");
    expect("zoomed hover", hover("map", 0.1, 0.8), markup);
    expect("zoomed pixels", painted(0.1, 0.8), "true");
    send("wheel", "bytes", 0.5, 0.5, { deltaY: 5000, shiftKey: true });
    expect("pan", range(), "Calls 3 to 8");
    byId("reset").click();
    expect("reset", range(), "Calls 0 to 8");
    send("wheel", "bytes", 0.001, 0.5, { deltaY: -200 });
    expect("wheel", range(), "Calls 0 to 5");
    send("dblclick", "map", 0.5, 0.5);
    drag("map", [0.3, 0.7], [0.3, 0.95]);
    expect("address zoom", hover("map", 0.5, 0.1), markup);
  }

  let verdict = "passed";
  try {
    check();
  } catch (error) {
    verdict = error.message;
  }
  document.title = ["verdict", verdict].join(": ");
})();
