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
		name: "ui", summary: "Open the web console, signed in, and print a link that signs in once", example: "muster ui",
		flags: []cli.Flag{
			switchFlag("no-browser", "only print the link"),
			&cli.StringFlag{Name: "url", Usage: "reach the console at `URL`, as through a proxy or a tunnel", DefaultText: "where a node serves it"},
			dataDirFlag(),
		},
		run: connected(runUI),
	}
}

func runUI(in *invocation, c *client) error {
	base := in.String("url")
	if base != "" && !strings.HasPrefix(base, "http://") && !strings.HasPrefix(base, "https://") {
		return exitf(exitUsage, "--url must begin with http:// or https://, as in https://muster.example.com")
	}
	printed, err := in.signIn(c, base)
	if err != nil {
		return err
	}
	opening := false
	if opener := browserCommand(); opener != nil && !in.Bool("no-browser") {
		// The browser gets a code of its own, so that the printed link is still good if no window comes.
		own, err := in.signIn(c, base)
		opening = err == nil && launch(append(opener, signInLink(own))) == nil
	}
	in.say("%sThis link signs in once, within %s:", when(opening, "Opening the console in your browser. "),
		textfmt.Duration(time.Until(printed.Expires.AsTime()).Round(time.Minute)))
	in.print("%s", signInLink(printed))
	return nil
}

// signIn takes an empty base for the address that the cluster knows.
func (in *invocation) signIn(c *client, base string) (*pb.SignIn, error) {
	s, err := pb.NewConsoleClient(c).CreateSignIn(in.ctx, &pb.CreateSignInRequest{})
	if err != nil {
		return nil, err
	}
	if s.Url = cmp.Or(strings.TrimSuffix(base, "/"), s.Url); s.Url == "" {
		return nil, errors.New("no member serves the console; start an agent with --http, as in --http 127.0.0.1:7480, or name a worker's with --url")
	}
	return s, nil
}

// signInLink has the code in its fragment, which a browser keeps from proxies and their logs.
func signInLink(s *pb.SignIn) string { return s.Url + "/signin#" + s.Code }

// browserCommand returns nil on a machine with no screen, where a text browser would take over the terminal.
func browserCommand() []string {
	switch chosen := strings.Fields(os.Getenv("BROWSER")); {
	case len(chosen) > 0:
		return chosen
	case runtime.GOOS == "darwin":
		return []string{"open"}
	case runtime.GOOS == "windows":
		return []string{"rundll32", "url.dll,FileProtocolHandler"}
	case os.Getenv("DISPLAY") != "" || os.Getenv("WAYLAND_DISPLAY") != "":
		return []string{"xdg-open"}
	}
	return nil
}

// launch does not wait, as the program may be the browser itself.
func launch(argv []string) error {
	cmd := exec.Command(argv[0], argv[1:]...)
	if err := cmd.Start(); err != nil {
		return err
	}
	return cmd.Process.Release()
}
