package cli

import (
	"fmt"
	"net"
	"slices"
	"strings"
	"time"

	"github.com/urfave/cli/v2"
	"google.golang.org/protobuf/types/known/durationpb"

	"muster/internal/base/textfmt"
	"muster/pb"
)

var roles = []string{"member", "worker", "viewer", "operator", "admin"}

func tokenCommand() *command {
	return group("token", "Make, list and revoke tokens", &command{
		name: "create", summary: "Print a token: for any number of nodes to join with, or for commands as MUSTER_TOKEN",
		example: "muster token create --role member\nmuster token create --role operator --name ci --namespace shop",
		flags: []cli.Flag{
			&cli.StringFlag{Name: "role", Usage: "the `ROLE`: member or worker for nodes; viewer, operator or admin for commands"},
			&cli.DurationFlag{Name: "ttl", DefaultText: "24h for nodes, else 90 days", Usage: "the `DURATION` until it expires"},
			&cli.StringFlag{Name: "name", Usage: "the `NAME` under which its changes are recorded"},
			&cli.StringFlag{Name: "namespace", Usage: "keep a viewer or an operator to this `NAMESPACE`"},
			dataDirFlag(),
		},
		run: connected(createToken),
	}, &command{
		name: "list", summary: "List the tokens, without their secrets", example: "muster token list", flags: []cli.Flag{jsonFlag(), dataDirFlag()},
		run: showing(func(in *invocation, c *client) (*pb.ListTokensResponse, error) {
			return c.ListTokens(in.ctx, &pb.ListTokensRequest{})
		}, (*invocation).printTokens),
	}, &command{
		name: "revoke", words: "TOKEN", summary: "End a token, given its name, its id or its text; nodes that joined with it stay",
		example: "muster token revoke ci", flags: []cli.Flag{dataDirFlag()},
		run: connected(func(in *invocation, c *client) error {
			t, err := c.RevokeToken(in.ctx, &pb.RevokeTokenRequest{Token: in.arg(0), RequestId: requestID()})
			if err == nil {
				in.print("%s token %s revoked", t.Role, t.Id)
			}
			return err
		}),
	})
}

func createToken(in *invocation, c *client) error {
	role := strings.ToLower(in.String("role"))
	if role == "" {
		return exitf(exitUsage, "a token needs a role; add --role with %s", textfmt.Either(roles))
	} else if err := oneOf("--role", role, roles); err != nil {
		return err
	}
	if in.IsSet("ttl") && in.Duration("ttl") == 0 {
		return exitf(exitUsage, "--ttl must be longer than zero, as every token expires; a year is 8760h")
	}
	t, err := c.CreateToken(in.ctx, &pb.CreateTokenRequest{
		Role: pb.TokenRecord_Role(pb.TokenRecord_Role_value[role]), Ttl: durationpb.New(in.Duration("ttl")), Name: in.String("name"), Namespace: in.String("namespace"),
		RequestId: requestID(),
	})
	if err != nil {
		return err
	}
	reachable := func(address string) bool {
		host, _, _ := net.SplitHostPort(address)
		return host != "localhost" && !net.ParseIP(host).IsLoopback()
	}
	if !slices.ContainsFunc(t.Addresses, reachable) {
		in.say("warning: the cluster listens only on loopback (%s), so the token works only on this machine; see --listen",
			strings.Join(t.Addresses, ", "))
	}
	in.print("%s", t.Token)
	return nil
}

func (in *invocation) printTokens(list *pb.ListTokensResponse) {
	if len(list.Tokens) == 0 {
		in.say("There are no tokens. Make one with `muster token create`.")
		return
	}
	t := newTable("ID", "NAME", "ROLE", "NAMESPACE", "CREATED", "BY", "EXPIRES")
	for _, token := range list.Tokens {
		t.add(token.Id, token.Name, token.Role.String(), token.Namespace, clock(token.Created), token.By,
			fmt.Sprint(clock(token.Expires), when(token.Expires.AsTime().Before(time.Now()), " (expired)")))
	}
	t.write(in.out)
}
