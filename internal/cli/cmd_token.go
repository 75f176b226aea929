package cli

import (
	"net"
	"slices"
	"strings"
	"time"

	"github.com/urfave/cli/v2"
	"google.golang.org/protobuf/types/known/durationpb"

	"muster/internal/base/textfmt"
	"muster/pb"
)

var tokenRoles = []string{"member", "worker", "viewer", "operator", "admin"}

func tokenCommand() *command {
	return commandGroup("token", "Make, list and revoke tokens", tokenCreateCommand(), tokenListCommand(), tokenRevokeCommand())
}

func tokenCreateCommand() *command {
	return &command{
		name:    "create",
		summary: "Print a token: for any number of nodes to join with, or for commands as MUSTER_TOKEN",
		example: "muster token create --role worker\nmuster token create --role operator --name ci --namespace shop",
		flags: []cli.Flag{
			&cli.StringFlag{Name: "role", Usage: "the `ROLE`: member for the first 3 or 5 nodes, worker for the rest; viewer, operator or admin for commands"},
			&cli.DurationFlag{Name: "ttl", DefaultText: "24h for nodes, else 90 days", Usage: "the `DURATION` until it expires"},
			&cli.StringFlag{Name: "name", Usage: "the `NAME` under which its changes are recorded"},
			&cli.StringFlag{Name: "namespace", Usage: "keep a viewer or an operator to this `NAMESPACE`"},
			dataDirFlag(),
		},
		run: withClient(createToken),
	}
}

func createToken(in *invocation, c *client) error {
	role := strings.ToLower(in.String("role"))
	if role == "" {
		return exitf(exitUsage, "a token needs a role; add --role with %s", textfmt.JoinOr(tokenRoles))
	}
	if err := checkOneOf("--role", role, tokenRoles); err != nil {
		return err
	}
	if in.IsSet("ttl") && in.Duration("ttl") == 0 {
		return flagErrorf("ttl", "must be longer than zero, as every token expires; a year is 8760h")
	}

	created, err := c.CreateToken(in.ctx, &pb.CreateTokenRequest{
		Role:      pb.TokenRecord_Role(pb.TokenRecord_Role_value[role]),
		Ttl:       durationpb.New(in.Duration("ttl")),
		Name:      in.String("name"),
		Namespace: in.String("namespace"),
		RequestId: newRequestID(),
	})
	if err != nil {
		return err
	}

	if !slices.ContainsFunc(created.Addresses, isBeyondLoopback) {
		in.warnf("the cluster listens only on loopback (%s), so the token works only on this machine; see --listen",
			strings.Join(created.Addresses, ", "))
	}
	if role == pb.TokenRecord_member.String() {
		in.adviseOnMembers(c)
	}
	in.printf("%s", created.Token)
	return nil
}

// ampleMembers is how many members let a cluster go on without any one of them.
const ampleMembers = 3

// adviseOnMembers leads to workers, once the cluster has members enough.
func (in *invocation) adviseOnMembers(c *client) {
	s, _ := getCluster(in, c) // The token matters more than the advice.
	if members := len(s.GetMembers()) + int(s.GetStandbys()); members >= ampleMembers {
		in.notef("The cluster has %d members, and 3 or 5 are enough. Each holds its keys and can read every secret, "+
			"so join further hosts with `muster token create --role worker`.", members)
	}
}

func isBeyondLoopback(address string) bool {
	host, _, _ := net.SplitHostPort(address)
	return host != "localhost" && !net.ParseIP(host).IsLoopback()
}

func tokenListCommand() *command {
	return &command{
		name:    "list",
		summary: "List the tokens, without their secrets",
		example: "muster token list",
		flags:   []cli.Flag{jsonFlag(), dataDirFlag()},
		run:     withQuery(listTokens, (*invocation).printTokens),
	}
}

func listTokens(in *invocation, c *client) (*pb.ListTokensResponse, error) {
	return c.ListTokens(in.ctx, &pb.ListTokensRequest{})
}

func (in *invocation) printTokens(list *pb.ListTokensResponse) {
	if len(list.Tokens) == 0 {
		in.notef("There are no tokens. Make one with `muster token create`.")
		return
	}
	t := newTable("ID", "NAME", "ROLE", "NAMESPACE", "CREATED", "BY", "EXPIRES")
	for _, token := range list.Tokens {
		expired := token.Expires.AsTime().Before(time.Now())
		t.addRow(token.Id, token.Name, token.Role.String(), token.Namespace, formatTime(token.Created), token.By,
			formatTime(token.Expires)+textIf(expired, " (expired)"))
	}
	t.write(in.stdout)
}

func tokenRevokeCommand() *command {
	return &command{
		name:    "revoke",
		args:    "TOKEN",
		summary: "End a token, given its name, its id or its text; nodes that joined with it stay",
		example: "muster token revoke ci",
		flags:   []cli.Flag{dataDirFlag()},
		run:     withClient(revokeToken),
	}
}

func revokeToken(in *invocation, c *client) error {
	revoked, err := c.RevokeToken(in.ctx, &pb.RevokeTokenRequest{Token: in.arg(0), RequestId: newRequestID()})
	if err != nil {
		return err
	}
	in.printf("%s token %s revoked", revoked.Role, revoked.Id)
	return nil
}
