package cli

import (
	"cmp"
	"errors"
	"os"
	"os/exec"
	"runtime"
	"strings"
	"time"

	"github.com/urfave/cli/v2"

	"muster/internal/base/textfmt"
	"muster/pb"
)

func uiCommand() *command {
	return &command{
		name:    "ui",
		summary: "Open the web console, signed in, and print a link that signs in once",
		example: "muster ui",
		flags: []cli.Flag{
			boolFlag("no-browser", "only print the link"),
			&cli.StringFlag{
				Name:        "url",
				Usage:       "reach the console at `URL`, as through a proxy or a tunnel",
				DefaultText: "where a node serves it",
			},
			dataDirFlag(),
		},
		run: withClient(runUI),
	}
}

func runUI(in *invocation, c *client) error {
	baseURL := in.String("url")
	hasScheme := strings.HasPrefix(baseURL, "http://") || strings.HasPrefix(baseURL, "https://")
	if baseURL != "" && !hasScheme {
		return flagErrorf("url", "must begin with http:// or https://, as in https://muster.example.com")
	}
	signIn, err := in.createSignIn(c, baseURL)
	if err != nil {
		return err
	}

	opened := false
	if !in.Bool("no-browser") {
		opened = in.openConsole(c, baseURL)
	}
	lifetime := time.Until(signIn.Expires.AsTime()).Round(time.Minute)
	in.notef("%sThis link signs in once, within %s:",
		textIf(opened, "Opening the console in your browser. "), textfmt.Duration(lifetime))
	in.printf("%s", signInLink(signIn))
	return nil
}

// createSignIn asks for a code that signs in once. An empty baseURL stands for
// the console's address as the cluster knows it.
func (in *invocation) createSignIn(c *client, baseURL string) (*pb.SignIn, error) {
	signIn, err := pb.NewConsoleClient(c).CreateSignIn(in.ctx, &pb.CreateSignInRequest{})
	if err != nil {
		return nil, err
	}
	signIn.Url = cmp.Or(strings.TrimSuffix(baseURL, "/"), signIn.Url)
	if signIn.Url == "" {
		return nil, errors.New("no member serves the console; start an agent with --http, as in --http 127.0.0.1:7480, " +
			"or name a worker's with --url")
	}
	return signIn, nil
}

// signInLink puts the code in the URL's fragment, which a browser keeps from proxies and their logs.
func signInLink(s *pb.SignIn) string { return s.Url + "/signin#" + s.Code }

// openConsole starts a browser, and reports whether it could. The browser gets a
// code of its own, so that the printed link is still good if no window comes.
func (in *invocation) openConsole(c *client, baseURL string) bool {
	argv := browserArgv()
	if argv == nil {
		return false
	}
	signIn, err := in.createSignIn(c, baseURL)
	if err != nil {
		return false
	}

	cmd := exec.Command(argv[0], append(argv[1:], signInLink(signIn))...)
	if err := cmd.Start(); err != nil {
		return false
	}
	// The program is not waited for, as it may be the browser itself.
	return cmd.Process.Release() == nil
}

// browserArgv returns the command that opens a URL. It returns nil on a machine
// with no screen, where a text browser would take over the terminal.
func browserArgv() []string {
	if chosen := strings.Fields(os.Getenv("BROWSER")); len(chosen) > 0 {
		return chosen
	}
	switch {
	case runtime.GOOS == "darwin":
		return []string{"open"}
	case runtime.GOOS == "windows":
		return []string{"rundll32", "url.dll,FileProtocolHandler"}
	case os.Getenv("DISPLAY") != "" || os.Getenv("WAYLAND_DISPLAY") != "":
		return []string{"xdg-open"}
	default:
		return nil
	}
}
