package e2e

import (
	"context"
	"fmt"
	"os/exec"
	"strings"
	"sync"
	"testing"

	cdpbrowser "github.com/chromedp/cdproto/browser"
	"github.com/chromedp/chromedp"

	"muster/internal/testing/expect"
	"muster/internal/testing/rig"
)

// These are widths of a window.
const (
	phoneWidth = 375
	deskWidth  = 1280
)

// browser is a tab of a real Chromium, which can reach nothing but loopback.
type browser struct {
	t   *testing.T
	ctx context.Context
}

func newBrowser(t *testing.T) *browser {
	t.Helper()
	path, err := exec.LookPath("chromium")
	expect.SkipUnless(t, err == nil, "the program chromium")
	home := rig.TempDir(t)
	options := append(chromedp.DefaultExecAllocatorOptions[:],
		chromedp.ExecPath(path),
		chromedp.NoSandbox,
		chromedp.DisableGPU,
		chromedp.WindowSize(deskWidth, 600),
		chromedp.StartTimeout(expect.Timeout),
		chromedp.Env("HOME="+home, "XDG_CONFIG_HOME="+home, "XDG_CACHE_HOME="+home),
		chromedp.Flag("disable-background-networking", true),
		chromedp.Flag("disable-component-update", true),
		chromedp.Flag("no-proxy-server", true),
		chromedp.Flag("host-resolver-rules", "MAP * ~NOTFOUND, EXCLUDE 127.*"),
	)
	allocator, release := chromedp.NewExecAllocator(context.Background(), options...)
	ctx, closeTab := chromedp.NewContext(allocator)
	var listening sync.WaitGroup
	t.Cleanup(func() {
		_ = chromedp.Cancel(ctx) // A graceful close leaves no helper process behind.
		closeTab()
		release()
		listening.Wait()
	})
	expect.NoError(t, chromedp.Do(ctx))

	messages := chromedp.Console(ctx)
	listening.Go(func() {
		for m, err := range messages {
			if err != nil {
				return
			}
			if m.Type == chromedp.ConsoleException || strings.Contains(m.Text, "Content Security Policy") {
				t.Errorf("the browser complains: %s", m.Text)
			}
		}
	})
	return &browser{t: t, ctx: ctx}
}

// newWindow returns another window of the same browser.
func (b *browser) newWindow() *browser {
	b.t.Helper()
	ctx, closeWindow := chromedp.NewContext(b.ctx, chromedp.WithNewWindow(true))
	b.t.Cleanup(closeWindow)
	expect.NoError(b.t, chromedp.Do(ctx))
	return &browser{t: b.t, ctx: ctx}
}

func (b *browser) resize(width int64) {
	b.t.Helper()
	b.do(chromedp.EmulateViewport(width, 800))
}

func (b *browser) saveDownloadsIn(dir string) {
	b.t.Helper()
	params := cdpbrowser.SetDownloadBehaviorParams{Behavior: cdpbrowser.SetDownloadBehaviorBehaviorAllow, DownloadPath: dir}
	_, err := chromedp.CallBrowser(b.ctx, cdpbrowser.SetDownloadBehavior, params)
	expect.NoError(b.t, err)
}

// screenshot returns what is in view, as a PNG.
func (b *browser) screenshot() []byte {
	b.t.Helper()
	image, err := chromedp.Run(b.ctx, chromedp.CaptureScreenshot())
	expect.NoError(b.t, err)
	return image
}

// do runs actions in the tab.
func (b *browser) do(steps ...chromedp.Action[chromedp.Void]) {
	b.t.Helper()
	ctx, cancel := context.WithTimeout(b.ctx, expect.Timeout)
	defer cancel()
	expect.NoError(b.t, chromedp.Do(ctx, steps...))
}

func (b *browser) open(url string) {
	b.t.Helper()
	b.do(chromedp.Navigate(url))
	b.await(pageIsReady)
}

// pageIsReady holds once a page has its content, and its scripts have started.
const pageIsReady = `document.readyState === "complete" && !document.documentElement.hasAttribute("aria-busy")`

// click waits for an element, and clicks it.
func (b *browser) click(selector string) {
	b.t.Helper()
	b.await(fmt.Sprintf(`%s && document.querySelector(%q)`, pageIsReady, selector))
	b.do(chromedp.Click(chromedp.CSS(selector)))
}

// press types into whatever has the focus.
func (b *browser) press(keys string) {
	b.t.Helper()
	b.await(pageIsReady)
	b.do(chromedp.KeyEvent(keys))
}

// eval returns an expression's value as text.
func (b *browser) eval(expression string) string {
	b.t.Helper()
	value, err := b.tryEval(expression)
	expect.NoError(b.t, err)
	return value
}

func (b *browser) tryEval(expression string) (string, error) {
	ctx, cancel := context.WithTimeout(b.ctx, expect.Timeout)
	defer cancel()
	return chromedp.Run(ctx, chromedp.Evaluate[string]("String("+expression+")"))
}

// await waits until a JavaScript condition holds. If it never does, the page is logged.
func (b *browser) await(condition string) {
	b.t.Helper()
	met := false
	defer func() {
		if !met {
			page, _ := b.tryEval(`location.href + "\n" + document.body.innerText`)
			b.t.Logf("the page: %s", page)
		}
	}()
	expect.Eventually(b.t, condition, func() bool {
		value, _ := b.tryEval("Boolean(" + condition + ")") // This fails while the browser is between two pages.
		met = value == "true"
		return met
	})
}

// awaitText waits until the first element that matches the selector shows the text.
func (b *browser) awaitText(selector, text string) {
	b.t.Helper()
	b.await(fmt.Sprintf("document.querySelector(%q)?.innerText.includes(%q)", selector, text))
}

// check checks that a JavaScript condition holds now.
func (b *browser) check(what, condition string) {
	b.t.Helper()
	if b.eval("Boolean("+condition+")") != "true" {
		b.t.Errorf("%s: %s is false", what, condition)
	}
}

// confirmAction clicks the button of an action, and confirms it.
func (b *browser) confirmAction(name string) {
	b.t.Helper()
	b.click("[data-action=" + name + "]")
	b.click("dialog[open] #confirmed")
	b.await(`!document.querySelector("dialog[open]")`)
}
