package redact

import (
	"testing"

	"muster/pb"
)

func TestSecretsAreHiddenInText(t *testing.T) {
	secrets := New([]string{"hunter2", "hunter2-and-more", "a\"b\ncd", "42", ""})
	for text, want := range map[string]string{
		"login hunter2 failed":    "login (hidden) failed",
		"hunter2-and-more":        "(hidden)",
		"x hunter2-and-more":      "x (hidden)",
		`no file "/a\"b\ncd/x"`:   `no file "/(hidden)/x"`,
		"42":                      "(hidden)",
		`PIN = "42"`:              `PIN = "(hidden)"`,
		"exited with 1 after 42s": "exited with 1 after 42s",
		"":                        "",
	} {
		if got := secrets.Text(text); got != want {
			t.Errorf("%q became %q, not %q", text, got, want)
		}
	}
}

func TestSettingsThatAreSecretByNatureAreFound(t *testing.T) {
	task := &pb.Task{
		Driver: &pb.Task_Docker{Docker: &pb.Docker{Image: "app", Auth: &pb.RegistryAuth{Username: "me", Password: "pw"}}},
		Env:    map[string]string{"HOOK": "curl https://chat.example/T0/abc"},
		Artifacts: []*pb.Artifact{
			{Source: "https://me:p%40ss@files.example/a@1.tgz", Headers: map[string]string{"authorization": "Bearer xyz", "Accept": "*/*"}},
			{Source: "ssh://git@code.example/repo", Sshkey: "c2VjcmV0"},
			{Source: "https://me:other@${meta.mirror}/a.tgz"},
		},
	}
	spec := &pb.JobSpec{Notify: []*pb.Notify{{Url: "https://chat.example/T0/abc"}}, Groups: []*pb.Group{{Tasks: []*pb.Task{task}}}}
	shown := Copy(Of(&pb.Version{Spec: spec}), spec)
	got := shown.Groups[0].Tasks[0]
	for _, c := range []struct{ got, want string }{
		{shown.Notify[0].Url, Hidden},
		{got.Env["HOOK"], "curl (hidden)"},
		{got.DriverSecret(), Hidden},
		{got.Artifacts[0].Source, "https://(hidden)@files.example/a@1.tgz"},
		{got.Artifacts[0].Headers["authorization"], Hidden},
		{got.Artifacts[0].Headers["Accept"], "*/*"},
		{got.Artifacts[1].Source, "ssh://git@code.example/repo"},
		{got.Artifacts[1].Sshkey, Hidden},
		{got.Artifacts[2].Source, "https://(hidden)@${meta.mirror}/a.tgz"},
		{task.DriverSecret(), "pw"},
	} {
		if c.got != c.want {
			t.Errorf("got %q, not %q", c.got, c.want)
		}
	}
}
