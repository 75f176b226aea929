package cli

import (
	"errors"
	"fmt"
	"time"

	"github.com/urfave/cli/v2"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"muster/internal/base/loop"
	"muster/pb"
)

// rotationPoll is how often a command asks how far a rotation has come.
const rotationPoll = 250 * time.Millisecond

func rotateKeysCommand() *command {
	return &command{
		name:    "rotate-keys",
		summary: "Replace the cluster's two authorities and its key for variables, while all keeps running",
		example: "muster cluster rotate-keys",
		flags:   []cli.Flag{boolFlag("detach", "return at once, and leave the rotation to go on"), dataDirFlag()},
		run:     withClient(rotateKeys),
	}
}

func rotateKeys(in *invocation, c *client) error {
	if _, err := c.RotateKeys(in.ctx, &pb.RotateKeysRequest{RequestId: newRequestID()}); err != nil {
		return err
	}
	return in.followRotation(c)
}

// followRotation tells of each step of a rotation that has been asked for, until it has ended.
func (in *invocation) followRotation(c *client) error {
	if in.Bool("detach") {
		in.printf("keys: to be replaced; `muster cluster status` shows how far that has come")
		return nil
	}

	var step string
	var stepBegan time.Time
	told := map[string]bool{} // A new leader goes through the steps that are done again.
	for {
		s, err := getCluster(in, c)
		if status.Code(err) == codes.Unauthenticated { // The node that has been removed may be this very one.
			return errors.New("the keys are being replaced; `muster cluster status` on another member shows how far that has come")
		}
		if err != nil {
			return fmt.Errorf("the keys are to be replaced, and how far that has come is not known: %s", status.Convert(err).Message())
		}
		switch keys := s.Keys; {
		case keys.GetRotation() == "":
			in.printf("keys: replaced, and at generation %d", keys.GetGeneration())
			in.noteOutdatedTokens(keys)
			return nil
		case keys.Blocked && keys.Rotation == step && time.Since(stepBegan) > 4*rotationPoll:
			return fmt.Errorf("the keys are not replaced yet, and will be once this is mended: %s", keys.Rotation)
		case keys.Rotation != step:
			step, stepBegan = keys.Rotation, time.Now()
			if !keys.Blocked && !told[step] {
				told[step] = true
				in.printf("keys: %s", step)
			}
		}
		if !loop.Sleep(in.ctx, rotationPoll) {
			return in.ctx.Err()
		}
	}
}

func (in *invocation) noteOutdatedTokens(keys *pb.KeyStatus) {
	if n := keys.GetOutdatedTokenCount(); n > 0 {
		in.notef("Tokens keep working. `muster cluster status` lists those that still trust a retired authority: %d.", n)
	}
}

func formatKeys(keys *pb.KeyStatus) string {
	text := "never rotated"
	if keys.Generation > 0 {
		text = fmt.Sprintf("generation %d, made %s", keys.Generation, formatTime(keys.RotatedAt))
	}
	return text + textIf(keys.Rotation != "" && !keys.Blocked, "; now "+keys.Rotation)
}

func (in *invocation) printOutdatedTokens(keys *pb.KeyStatus) {
	if keys.GetOutdatedTokenCount() == 0 {
		return
	}
	in.printf("\nThese tokens trust a retired authority, so whoever has its key can pose as the cluster to their holders.")
	in.printf("Replace each with `muster token create` and `muster token revoke`.")
	t := newTable("TOKEN", "NAME", "ROLE", "EXPIRES")
	for _, token := range keys.OutdatedTokens {
		t.addRow(token.Id, token.Name, token.Role.String(), formatTime(token.Expires))
	}
	t.write(in.stdout)
	if more := int(keys.OutdatedTokenCount) - len(keys.OutdatedTokens); more > 0 {
		in.printf("and %d more", more)
	}
}
